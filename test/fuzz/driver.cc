// Lets libFuzzer drive a JavaScript function. run.js supplies the coverage.
#include <napi.h>

#include <cstdlib>
#include <string>
#include <vector>

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*test)(const uint8_t*, size_t));
extern "C" void __sanitizer_cov_8bit_counters_init(uint8_t* start, uint8_t* end);

namespace {

Napi::Function target;

int TestOne(const uint8_t* data, size_t size) {
  const Napi::HandleScope scope(target.Env());
  if (!target({Napi::Buffer<uint8_t>::Copy(target.Env(), data, size)}).ToBoolean()) std::abort();
  return 0;
}

// fuzz(arguments, counters, target): the target returns whether the input passed.
void Fuzz(const Napi::CallbackInfo& info) {
  const auto words = info[0].As<Napi::Array>();
  std::vector<std::string> texts = {"fuzz"};
  for (uint32_t i = 0; i < words.Length(); ++i) texts.push_back(words.Get(i).ToString());
  std::vector<char*> pointers;
  for (std::string& text : texts) pointers.push_back(text.data());
  auto counters = info[1].As<Napi::Uint8Array>();
  __sanitizer_cov_8bit_counters_init(counters.Data(), counters.Data() + counters.ByteLength());
  target = info[2].As<Napi::Function>();
  int argc = static_cast<int>(pointers.size());
  char** argv = pointers.data();
  LLVMFuzzerRunDriver(&argc, &argv, TestOne);
}

Napi::Object Initialize(Napi::Env env, Napi::Object exports) {
  exports["fuzz"] = Napi::Function::New(env, Fuzz);
  return exports;
}

}  // namespace

NODE_API_MODULE(fuzz_driver, Initialize)
