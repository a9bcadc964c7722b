from openvino import opset13

import graphs
from ovdeploy.graph.names import node_names, renumber_new_nodes


def two_products(x):
    given = graphs.product(x)
    given.set_friendly_name("MatMul_7")
    new = opset13.relu(given)
    derived = opset13.negative(new)
    derived.set_friendly_name(f"{new.get_friendly_name()}/fq_output")
    derived.output(0).set_names({"y"})
    return derived


def test_two_copies_of_a_graph_become_one_file():
    saved = []
    for _ in range(2):
        model = graphs.graph(two_products)
        renumber_new_nodes(model, ["MatMul_7/WithoutBiases"])
        saved.append(graphs.save_ir(model).read_text())
    assert saved[0] == saved[1]
    assert node_names(model) == ["Parameter_01", "Constant_02", "MatMul_7", "Relu_03", "Relu_03/fq_output", "Result_04"]


def test_a_second_rewrite_keeps_the_names_of_the_first():
    model = graphs.linear()
    renumber_new_nodes(model)
    result = model.get_results()[0]
    result.input(0).replace_source_output(opset13.relu(result.input_value(0)).output(0))
    renumber_new_nodes(model)
    assert node_names(model) == ["Parameter_01", "Constant_02", "MatMul_03", "Relu_05", "Result_04"]
