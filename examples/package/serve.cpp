// Runs a package once, with no Python. Nothing here knows of dsl-kernels.
//
//   serve PACKAGE INPUTS OUTPUTS
//
// INPUTS is a list of tensors from `torch.save`. OUTPUTS gets a tuple of them, for `torch.load`.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: serve PACKAGE INPUTS OUTPUTS");
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  const c10::Device device(model.get_metadata().at("AOTI_DEVICE_KEY"));

  std::ifstream source(argv[2], std::ios::binary);
  if (!source) throw std::runtime_error(std::string("cannot read ") + argv[2]);
  const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(source), {}});
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& input : saved.toListRef()) inputs.push_back(input.toTensor().to(device));

  std::vector<c10::IValue> outputs;
  for (const at::Tensor& output : model.run(inputs)) {
    std::cout << output.dtype() << " " << output.sizes() << "\n";
    outputs.push_back(output.cpu());
  }

  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(outputs));
  if (!std::ofstream(argv[3], std::ios::binary).write(bytes.data(), bytes.size()).flush()) {
    throw std::runtime_error(std::string("cannot write ") + argv[3]);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
