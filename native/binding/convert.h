#pragma once

#include <napi.h>

#include <chrono>
#include <string>
#include <vector>

#include "base/error.h"
#include "codec/cast.h"
#include "format/writer.h"
#include "storage/readers.h"

// These convert between JavaScript values and the engine's plain structs. lib/engine/binding.ts has
// the shapes.
namespace tensorkeep::binding {

size_t ToSize(Napi::Value value);
std::vector<size_t> ToSizes(Napi::Value array);
double ToDouble(Napi::Value number);
std::string ToText(Napi::Value string);
bool ToBool(Napi::Value value);

// The memory of a typed array or a DataView, valid until JavaScript runs again.
struct View {
  MutableBytes bytes;
  napi_value buffer = nullptr;
};
View ToView(Napi::Value view);

std::span<const uint32_t> ToUint32s(Napi::Value typed_array);
std::vector<uint32_t> CopyUint32s(Napi::Value typed_array);
std::vector<ArrayType> ToArrayTypes(Napi::Value array);
Cast ToCast(Napi::Value object);  // It takes { from, to, saturates }.
std::vector<Document> ToDocuments(Napi::Value array);
Readers ToReaders(Napi::Value value);  // Undefined stands for everyone.

// Calls `convert` on each element.
template <typename Convert>
auto ToVector(Napi::Value value, Convert convert) {
  const auto array = value.As<Napi::Array>();
  const uint32_t length = array.Length();
  std::vector<decltype(convert(value))> result;
  result.reserve(length);
  for (uint32_t i = 0; i < length; ++i) result.push_back(convert(array.Get(i)));
  return result;
}

template <typename Items, typename Convert>
Napi::Array FromVector(Napi::Env env, const Items& items, Convert convert) {
  Napi::Array array = Napi::Array::New(env, items.size());
  uint32_t next = 0;
  for (const auto& item : items) array.Set(next++, convert(item));
  return array;
}

inline double ToMilliseconds(std::chrono::duration<double, std::milli> time) {
  return time.count();
}

Napi::Number FromSize(Napi::Env env, uint64_t size);
Napi::String FromText(Napi::Env env, std::string_view text);
Napi::Uint32Array FromUint32s(Napi::Env env, std::span<const uint32_t> numbers);
Napi::Buffer<char> FromBytes(Napi::Env env, std::string_view bytes);
Napi::Array FromSizes(Napi::Env env, const std::vector<size_t>& sizes);
Napi::Array FromTexts(Napi::Env env, const std::vector<std::string>& texts);
inline Napi::Value FromNothing(Napi::Env env, bool /*ignored*/) { return env.Undefined(); }
Napi::Object FromReaders(Napi::Env env, const Readers& readers);
Error ToError(Napi::Value failure);
Napi::Object FromError(Napi::Env env, const Error& error);

// Exports a function, whose exceptions reach JavaScript in the shape of FromError.
void Export(Napi::Object exports, const char* name,
            Napi::Value (*function)(const Napi::CallbackInfo&));

// Exports it as a method of one of the addon's objects.
void Export(Napi::Object exports, const char* object, const char* name,
            Napi::Value (*function)(const Napi::CallbackInfo&));

}  // namespace tensorkeep::binding
