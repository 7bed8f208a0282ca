// The input is decoded as the body of a frame, and also repeated, encoded and decoded by libzstd.
#include "codec/huffman.h"

#include <zstd.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tensorkeep;
  if (size < 2) return 0;
  std::vector<uint8_t> out(huffman::kMinBytes + size_t{data[0]} * 41);
  std::vector<uint8_t> other(out.size());
  std::vector<uint8_t> frame(sizeof(huffman::Header) + size);
  const auto libzstd_agrees = [&] {
    return ZSTD_decompress(other.data(), other.size(), frame.data(), frame.size()) == out.size() &&
           other == out;
  };
  std::ranges::copy(huffman::HeaderFor(out.size(), frame.size()), frame.begin());
  std::copy_n(data + 1, size - 1, &frame[sizeof(huffman::Header)]);
  if (huffman::Decode(frame, out) && !libzstd_agrees()) std::abort();

  if (size > 256) return 0;
  for (size_t i = 0; i < out.size(); ++i) out[i] = data[i % size];
  frame.resize(out.size());
  frame.resize(huffman::Encode(out, frame).value_or(0));
  if (!frame.empty() && !(libzstd_agrees() && (!huffman::Decode(frame, other) || other == out)))
    std::abort();
  return 0;
}
