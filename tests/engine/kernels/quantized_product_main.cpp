// Runs one quantized product, so that a test can run the kernel in an emulator.
//
// Standard input has five integers of a PackedMatrix, the number of rows, the blocks and x.
#include <cstdio>

#include "quantized/pack.cpp"
#include "quantized/product.cpp"

template <class T>
std::vector<T> read_items(size_t count) {
  std::vector<T> items(count);
  if (fread(items.data(), sizeof(T), count, stdin) != count) abort();
  return items;
}

int main() {
  auto sizes = read_items<int64_t>(6);
  PackedMatrix matrix{nullptr, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  auto blocks = read_items<uint8_t>(matrix.outputs * matrix.blocks * matrix.block_bytes);
  auto x = read_items<float>(sizes[5] * matrix.runs() * kRun);
  std::vector<char> strips(matrix.num_strips() * matrix.strip_bytes());
  std::vector<float> out(sizes[5] * matrix.outputs);
  matrix.strips = strips.data();
  kv_pack_blocks(&matrix, 0, matrix.outputs, blocks.data());
  ThreadPool threads(1);
  QuantizedWeights weights{&matrix, nullptr, 1, matrix.outputs};
  kv_quantized_linear(&threads, &weights, x.data(), sizes[5], nullptr, out.data());
  fwrite(out.data(), sizeof(float), out.size(), stdout);
}
