#include "binding/convert.h"

#include <array>

namespace tensorkeep::binding {
namespace {

size_t ElementSize(napi_typedarray_type type) {
  switch (type) {
    case napi_int8_array:
    case napi_uint8_array:
    case napi_uint8_clamped_array:
      return 1;
    case napi_int16_array:
    case napi_uint16_array:
      return 2;
    case napi_int32_array:
    case napi_uint32_array:
    case napi_float32_array:
      return 4;
    case napi_float64_array:
    case napi_bigint64_array:
    case napi_biguint64_array:
      return 8;
    default:
      throw Error(Code::kInvalidArgument, "this kind of typed array is not known");
  }
}

ChunkCodec ToCodec(Napi::Object type) {
  const Napi::Value foreign = type["foreignCodec"];
  if (foreign.IsUndefined()) return ChunkCodec(ToSize(type["shuffleWidth"]));
  return ChunkCodec(ToText(foreign) == "zstd" ? ChunkCodec::Foreign::kZstd
                                              : ChunkCodec::Foreign::kRaw);
}

Napi::Buffer<char> FromText(Napi::Env env, std::string_view text) {
  return Napi::Buffer<char>::Copy(env, text.data(), text.size());
}

}  // namespace

size_t ToSize(Napi::Value value) {
  const int64_t number = value.As<Napi::Number>().Int64Value();
  if (number < 0) throw Error(Code::kInvalidArgument, "a size is negative");
  return static_cast<size_t>(number);
}

std::vector<size_t> ToSizes(Napi::Value array) { return ToVector(array, ToSize); }

std::string ToText(Napi::Value string) { return string.As<Napi::String>().Utf8Value(); }

bool ToBool(Napi::Value value) { return value.As<Napi::Boolean>().Value(); }

View ToView(Napi::Value view) {
  // Node-API's own calls, since these also take views of shared memory, and in one step.
  View result;
  void* data = nullptr;
  size_t length = 0;
  napi_typedarray_type type = napi_uint8_array;
  if (napi_get_typedarray_info(view.Env(), view, &type, &length, &data, &result.buffer, nullptr) !=
          napi_ok &&
      napi_get_dataview_info(view.Env(), view, &length, &data, &result.buffer, nullptr) !=
          napi_ok) {
    throw Error(Code::kInvalidArgument, "expected a typed array or a DataView");
  }
  result.bytes = {static_cast<uint8_t*>(data), length * ElementSize(type)};
  return result;
}

std::span<const uint32_t> ToUint32s(Napi::Value typed_array) {
  const auto array = typed_array.As<Napi::Uint32Array>();
  return {array.Data(), array.ElementLength()};
}

std::vector<ArrayType> ToArrayTypes(Napi::Value array) {
  return ToVector(array, [](Napi::Value value) {
    const auto type = value.As<Napi::Object>();
    return ArrayType{
        .grid = {ToSizes(type["shape"]), ToSizes(type["chunkShape"]), ToSize(type["itemSize"])},
        .codec = ToCodec(type),
        .document = ToText(type["document"]),
    };
  });
}

std::vector<Document> ToDocuments(Napi::Value array) {
  return ToVector(array, [](Napi::Value value) {
    const auto object = value.As<Napi::Object>();
    Document document{.name = ToText(object["name"])};
    const std::vector<View> parts = ToVector(object["parts"], ToView);
    size_t size = 0;
    for (const View& part : parts) size += part.bytes.size();
    document.text.reserve(size);
    for (const View& part : parts) document.text += AsText(part.bytes);
    const Napi::Value timestamp_at = object["timestampAt"];
    if (!timestamp_at.IsUndefined()) document.timestamp_at = ToSize(timestamp_at);
    return document;
  });
}

Napi::Number FromSize(Napi::Env env, uint64_t size) {
  return Napi::Number::New(env, static_cast<double>(size));
}

Napi::Array FromSizes(Napi::Env env, const std::vector<size_t>& sizes) {
  return FromVector(env, sizes, [&](size_t size) { return FromSize(env, size); });
}

Napi::Object FromError(Napi::Env env, const Error& error) {
  constexpr std::array kCodes = {"INVALID_ARGUMENT", "NOT_FOUND",   "ALREADY_EXISTS", "CORRUPT",
                                 "MISMATCH",         "UNSUPPORTED", "LIMIT",          "IO",
                                 "ABORTED"};
  Napi::Object object = Napi::Object::New(env);
  object["code"] = kCodes.at(static_cast<size_t>(error.code()));
  object["message"] = error.what();
  object["errno"] = error.system_error();
  return object;
}

Napi::Array FromDamage(Napi::Env env, const std::vector<Damage>& damage) {
  return FromVector(env, damage, [&](const Damage& entry) {
    Napi::Object object = Napi::Object::New(env);
    object["file"] = entry.file;
    object["failure"] = FromError(env, entry.error);
    if (entry.array) object["array"] = *entry.array;
    return object;
  });
}

Napi::Object FromCheckpoint(Napi::Env env, const OpenCheckpoint& checkpoint) {
  const std::vector<StoredArray>& arrays = checkpoint.index.arrays;
  std::string names;
  auto document_of = Napi::Uint32Array::New(env, arrays.size());
  auto chunk_counts = Napi::Uint32Array::New(env, arrays.size());
  auto stored_sizes = Napi::Float64Array::New(env, arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    names.append(arrays[i].name).push_back('\0');
    document_of[i] = arrays[i].document;
    chunk_counts[i] = static_cast<uint32_t>(arrays[i].chunks.size());
    for (const StoredChunk& chunk : arrays[i].chunks) stored_sizes[i] += chunk.length;
  }
  Napi::Object object = Napi::Object::New(env);
  object["tree"] = FromText(env, checkpoint.tree);
  object["byOrbax"] = checkpoint.by_orbax;
  object["strings"] = FromText(env, checkpoint.strings);
  object["stepText"] = FromText(env, checkpoint.step_text);
  object["names"] = names;
  object["documents"] = FromVector(env, checkpoint.index.documents, std::identity());
  object["documentOf"] = document_of;
  object["chunkCounts"] = chunk_counts;
  object["storedSizes"] = stored_sizes;
  object["storedBytes"] = FromSize(env, checkpoint.stored_bytes);
  object["damage"] = FromDamage(env, checkpoint.damage);
  return object;
}

void Export(Napi::Object exports, const char* name,
            Napi::Value (*function)(const Napi::CallbackInfo&)) {
  const auto guarded = [function](const Napi::CallbackInfo& info) {
    try {
      return function(info);
    } catch (const Napi::Error&) {
      throw;
    } catch (...) {
      throw Napi::Error(info.Env(), FromError(info.Env(), CurrentError()));
    }
  };
  exports[name] = Napi::Function::New(exports.Env(), guarded, name);
}

}  // namespace tensorkeep::binding
