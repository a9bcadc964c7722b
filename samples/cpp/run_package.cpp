// Runs a standalone package of an image classifier or a detector, with nothing but OpenVINO.
//
//   run_package PACKAGE_FOLDER IMAGE.ppm [PRECISION]
//
// Each line that it prints is a score, a detector's box, and a label. It reads binary PPM and PGM files so as to need
// no image library; the pixels of an RGB cv::Mat, or of any other decoder, go in the same way.

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include <openvino/runtime/core.hpp>

namespace {

constexpr long kLongestSide = 30000;

long read_number(std::istream& file) {
    while ((file >> std::ws).peek() == '#') file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    long number = 0;
    file >> number;
    return number;
}

ov::Tensor read_image(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    std::string kind;
    file >> kind;
    const long width = read_number(file), height = read_number(file), white = read_number(file);
    const bool has_size = std::min(width, height) > 0 && std::max(width, height) <= kLongestSide;
    if ((kind != "P6" && kind != "P5") || !has_size || white != 255)
        throw std::runtime_error(path + " is not an 8-bit binary PPM or PGM file");
    file.get();
    ov::Tensor image(ov::element::u8, {1, size_t(height), size_t(width), kind == "P6" ? 3u : 1u});
    if (!file.read(static_cast<char*>(image.data()), image.get_byte_size()))
        throw std::runtime_error(path + " is cut short");
    return image;
}

std::vector<std::string> read_lines(const std::string& path) {
    std::ifstream file(path);
    std::vector<std::string> lines;
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    return lines;
}

bool has_output(const ov::CompiledModel& model, const std::string& name) {
    const auto& outputs = model.outputs();
    return std::any_of(outputs.begin(), outputs.end(), [&](const auto& port) { return port.get_names().count(name); });
}

void run(const std::string& package, const std::string& image_path, const ov::element::Type& precision) {
    const ov::Tensor image = read_image(image_path);
    ov::Core core;
    // The precision at which the model's accuracy was measured. The package's README.txt names it.
    auto model = core.compile_model(package + "/model.xml", "CPU", ov::hint::inference_precision(precision));
    auto request = model.create_infer_request();
    request.set_tensor("image", image);
    request.infer();

    const auto names = read_lines(package + "/labels.txt");
    const ov::Tensor scores = request.get_tensor("scores"), labels = request.get_tensor("labels");
    // A detector lists its unlikely objects too, after the `count` likely ones.
    const size_t count = has_output(model, "count") ? *request.get_tensor("count").data<int64_t>() : scores.get_size();
    for (size_t row = 0; row < count; ++row) {
        std::cout << scores.data<float>()[row] << '\t';
        if (has_output(model, "boxes")) {
            const float* box = request.get_tensor("boxes").data<float>() + 4 * row;
            std::cout << box[0] << ' ' << box[1] << ' ' << box[2] << ' ' << box[3] << '\t';
        }
        const size_t label = labels.data<int64_t>()[row];
        std::cout << (label < names.size() ? names[label] : "class " + std::to_string(label)) << '\n';
    }
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 3 && argc != 4) {
        std::cerr << "Usage: run_package PACKAGE_FOLDER IMAGE.ppm [f32|bf16|f16]\n";
        return 2;
    }
    try {
        run(argv[1], argv[2], ov::element::Type(argc == 4 ? argv[3] : "f32"));
    } catch (const std::exception& error) {
        std::cerr << "Error: " << error.what() << '\n';
        return 2;
    }
}
