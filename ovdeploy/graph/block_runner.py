"""Runs a model one block at a time over many samples, so that a block can be fitted to what the earlier ones give.

A typical use:

    with scratch_folder() as folder:
        runner = BlockRunner(model, feeds, compile_model, folder)
        for block in runner.blocks:
            statistics = gather(runner.observe(tensors_of_interest(block.model)))
            runner.advance(fitted(block.model, statistics))
        outputs = list(runner.outputs())
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import openvino as ov

from ovdeploy.graph.activation_cache import ActivationCache
from ovdeploy.graph.blocks import GraphBlock, input_ids, split_into_blocks
from ovdeploy.signature import Array, Tensors

DEFAULT_MEMORY_BYTES = 512 * 2**20


class BlockRunner:
    """Takes all the samples through one block before the next, and keeps the activations in between.

    Only one block is compiled at a time, and only the tensors that a later block reads are kept.

    Args:
        model: The graph to run. It is left as it is.
        feeds: The inputs of each call, in the order of the model's inputs. They are read once, and may differ in shape.
        compile_model: Compiles a block for the device, with the settings that the caller wants.
        folder: An empty folder for the activations that do not fit in memory. The caller removes it afterwards.
        memory_bytes: The most memory that the kept activations may take.
        ends: The nodes to cut the model after; by default, the sum of each residual block.

    Attributes:
        blocks: The model's blocks, in the order in which they run.
    """

    def __init__(
        self,
        model: ov.Model,
        feeds: Iterable[Tensors],
        compile_model: Callable[[ov.Model], ov.CompiledModel],
        folder: Path,
        *,
        memory_bytes: int = DEFAULT_MEMORY_BYTES,
        ends: Sequence[ov.Node] | None = None,
    ) -> None:
        self.blocks = split_into_blocks(model, ends)
        self._compile_model = compile_model
        self._cache = ActivationCache(folder, memory_bytes)
        self._blocks_done = 0
        self._samples = 0
        inputs = input_ids(model)
        for feed in feeds:
            for tensor, array in zip(inputs, feed.values(), strict=True):
                self._cache.put(tensor, self._samples, array)
            self._samples += 1

    @property
    def current(self) -> GraphBlock:
        """The block that runs next."""
        if self._blocks_done == len(self.blocks):
            raise ValueError("Every block has run already.")
        return self.blocks[self._blocks_done]

    def observe(self, tensors: Sequence[ov.Output]) -> Iterator[list[Array]]:
        """Yield, for each sample, the values of these tensors of the current block's model, without moving on."""
        block = self.current
        tapped = ov.Model(list(tensors), block.model.get_parameters(), "observed")
        return self._run(tapped.clone(), block)

    def advance(self, replacement: ov.Model | None = None) -> None:
        """Run the current block on every sample, keep its outputs for the later blocks, and move on to the next.

        If the block fails, the runner stays where it was.

        Args:
            replacement: A model to run in the block's place, such as a changed clone of it. Its inputs and outputs
                must stand for the same tensors, in the same order.
        """
        block = self.current
        model = block.model if replacement is None else replacement
        if len(model.inputs) != len(block.inputs) or len(model.outputs) != len(block.outputs):
            raise ValueError(
                f"The block has {len(block.inputs)} input(s) and {len(block.outputs)} output(s), "
                f"but its replacement has {len(model.inputs)} and {len(model.outputs)}."
            )
        # A failed attempt may have left some of them.
        for tensor in block.outputs:
            self._cache.drop(tensor)
        for sample, arrays in enumerate(self._run(model, block)):
            for tensor, array in zip(block.outputs, arrays, strict=True):
                self._cache.put(tensor, sample, array)

        self._blocks_done += 1
        still_needed = {tensor for later in self.blocks[self._blocks_done :] for tensor in later.inputs}
        for tensor in set(block.inputs) - still_needed:
            self._cache.drop(tensor)

    def outputs(self) -> Iterator[list[Array]]:
        """Run the remaining blocks as they are, and yield the whole model's outputs for each sample."""
        while self._blocks_done < len(self.blocks):
            self.advance()
        for sample in range(self._samples):
            yield [self._cache.get(tensor, sample) for tensor in self.blocks[-1].outputs]

    def _run(self, model: ov.Model, block: GraphBlock) -> Iterator[list[Array]]:
        """Yield the outputs of `model` on each sample's cached inputs of `block`."""
        request = self._compile_model(model).create_infer_request()
        for sample in range(self._samples):
            request.infer([self._cache.get(tensor, sample) for tensor in block.inputs])
            yield [output.data.copy() for output in request.output_tensors]
