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

Packing ToPacking(Napi::Value value) {
  if (value.IsUndefined()) return {};
  const auto packing = value.As<Napi::Object>();
  return {.kind = Packing::KindNamed(ToText(packing["kind"])),
          .bits = ToSize(packing["bits"]),
          .scale = packing.Get("scale").ToNumber(),
          .offset = packing.Get("offset").ToNumber()};
}

ChunkCodec ToCodec(Napi::Value value) {
  const auto codec = value.As<Napi::Object>();
  const Napi::Value strides = codec["strides"];
  return {.compression = ChunkCodec::CompressionNamed(ToText(codec["compression"])),
          .check = ChunkCodec::CheckNamed(ToText(codec["check"])),
          .width = ToSize(codec["width"]),
          .is_big_endian = ToBool(codec["isBigEndian"]),
          .header_bytes = ToSize(codec["headerBytes"]),
          .order = ToSizes(codec["order"]),
          .strides = strides.IsUndefined() ? std::vector<size_t>() : ToSizes(strides),
          .packing = ToPacking(codec["packing"])};
}

}  // namespace

size_t ToSize(Napi::Value value) {
  const int64_t number = value.As<Napi::Number>().Int64Value();
  if (number < 0) throw Error(Code::kInvalidArgument, "a size is negative");
  return static_cast<size_t>(number);
}

std::vector<size_t> ToSizes(Napi::Value array) { return ToVector(array, ToSize); }

double ToDouble(Napi::Value number) { return number.As<Napi::Number>().DoubleValue(); }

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

std::vector<uint32_t> CopyUint32s(Napi::Value typed_array) {
  const std::span<const uint32_t> numbers = ToUint32s(typed_array);
  return {numbers.begin(), numbers.end()};
}

std::vector<ArrayType> ToArrayTypes(Napi::Value array) {
  return ToVector(array, [](Napi::Value value) {
    const auto type = value.As<Napi::Object>();
    return ArrayType{
        .grid = {ToSizes(type["shape"]), ToSizes(type["chunkShape"]), ToSize(type["itemSize"])},
        .codec = ToCodec(type["codec"]),
        .document = type.Has("document") ? ToText(type["document"]) : "",
    };
  });
}

Cast ToCast(Napi::Value object) {
  const auto fields = object.As<Napi::Object>();
  return {ToText(fields["from"]), ToText(fields["to"]), fields.Get("saturates").ToBoolean()};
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

Napi::String FromText(Napi::Env env, std::string_view text) {
  return Napi::String::New(env, text.empty() ? "" : text.data(), text.size());
}

Napi::Uint32Array FromUint32s(Napi::Env env, std::span<const uint32_t> numbers) {
  auto array = Napi::Uint32Array::New(env, numbers.size());
  std::ranges::copy(numbers, array.Data());
  return array;
}

Napi::Buffer<char> FromBytes(Napi::Env env, std::string_view bytes) {
  return Napi::Buffer<char>::Copy(env, bytes.data(), bytes.size());
}

Napi::Array FromSizes(Napi::Env env, const std::vector<size_t>& sizes) {
  return FromVector(env, sizes, [&](size_t size) { return FromSize(env, size); });
}

Napi::Array FromTexts(Napi::Env env, const std::vector<std::string>& texts) {
  return FromVector(env, texts, std::identity());
}

Readers ToReaders(Napi::Value value) {
  if (value.IsUndefined()) return {};
  const auto object = value.As<Napi::Object>();
  Readers readers{.group = ToBool(object["group"]), .others = ToBool(object["others"])};
  if (object.Has("groupId")) readers.group_id = static_cast<uint32_t>(ToSize(object["groupId"]));
  return readers;
}

Napi::Object FromReaders(Napi::Env env, const Readers& readers) {
  Napi::Object object = Napi::Object::New(env);
  object["group"] = readers.group;
  object["others"] = readers.others;
  if (readers.group_id) object["groupId"] = *readers.group_id;
  return object;
}

Error ToError(Napi::Value failure) {
  const auto fields = failure.As<Napi::Object>();
  return {CodeNamed(ToText(fields["code"])), ToText(fields["message"])};
}

Napi::Object FromError(Napi::Env env, const Error& error) {
  Napi::Object object = Napi::Object::New(env);
  object["code"] = std::string(NameOf(error.code()));
  object["message"] = error.what();
  object["errno"] = error.system_error();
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

void Export(Napi::Object exports, const char* object, const char* name,
            Napi::Value (*function)(const Napi::CallbackInfo&)) {
  if (!exports.Has(object)) exports[object] = Napi::Object::New(exports.Env());
  Export(exports.Get(object).As<Napi::Object>(), name, function);
}

}  // namespace tensorkeep::binding
