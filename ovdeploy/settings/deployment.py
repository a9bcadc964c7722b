"""The settings of the verbs that put a finished model to use: `predict`, `serve` and `package`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ovdeploy.settings.fields import Holds, StrPath, setting


@dataclass(frozen=True)
class PredictSettings:
    """Which answers `predict` keeps, and how it runs and shows them."""

    top_k: int = setting(5, "The number of classes to show.", metavar="N")
    threshold: float | None = setting(
        None,
        "The minimum score of a box or a label. Default: the export's, or 0.5; 0 for entities and answers.",
        type=float,
        metavar="SCORE",
    )
    draw: StrPath | None = setting(
        None, "Save the images here, with boxes, masks or labels drawn on them.", metavar="DIR", holds=Holds.PATH
    )
    fallback: bool = setting(False, "Use the CPU if the device is missing or fails.")
    prompt: str | None = setting(None, "One of an embedding model's own prompts, such as query.", metavar="NAME")
    candidates: Sequence[str] | None = setting(
        None,
        "The texts that an image and text model chooses among: a list with commas, or a file with one on each line.",
        type=str,
        metavar="TEXTS",
    )
    modality: str | None = setting(None, "What an image and text model embeds: image, or text.", metavar="KIND")


@dataclass(frozen=True)
class ServeSettings:
    """Where the HTTP service listens, who may use it, and how its models are compiled."""

    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 for every one, with a key.", metavar="ADDRESS")
    port: int = setting(8000, "The port; 0 for any free one.", metavar="N")
    api_key: str | None = setting(None, "Require this bearer token. Default: OVDEPLOY_API_KEY.", metavar="KEY")
    no_api_key: bool = setting(False, "Let anyone who can reach --host use the server, with no key.")
    mode: str = setting(
        "throughput", "throughput, or latency for one client at a time.", metavar="NAME", holds=Holds.PUBLIC
    )


@dataclass(frozen=True)
class RequestLimits:
    """The largest requests that the HTTP service accepts, and how many it holds."""

    max_body: float = setting(32, "The largest request body.", type=float, metavar="MB")
    max_pixels: int = setting(50_000_000, "The most pixels in an image.", metavar="N")
    max_seconds: float = setting(600, "The longest audio clip.", type=float, metavar="S")
    max_batch: int | None = setting(
        None, "The most items in a request or a batch. By default 2,048 texts, or 256 others.", type=int, metavar="N"
    )
    max_characters: int = setting(5_000_000, "The most characters in all the texts of a request.", metavar="N")
    max_queue: int = setting(128, "The most requests that a model holds, waiting or running.", metavar="N")
    max_memory: float = setting(1000, "The memory that all requests share, and wait for.", type=float, metavar="MB")


@dataclass(frozen=True)
class PackageSettings:
    """The program or server that `package` prepares a bundle for."""

    target: str = setting("standalone", "standalone, ovms or triton.", metavar="TARGET", flag="for")
    standalone_graph: bool = setting(False, "Give a server the graph that takes pixels and gives answers.")
