#include "binding/trees.h"

#include "binding/convert.h"
#include "binding/exports.h"
#include "format/json.h"

namespace tensorkeep::binding {
namespace {

constexpr std::array kTagNames = {"array", "value", "ref", "instance", "keyed", "list"};

std::string ToTextOrEmpty(Napi::Value value) { return value.IsUndefined() ? "" : ToText(value); }

Tree ToTree(Napi::Value value) {
  const auto object = value.As<Napi::Object>();
  Tree tree{.types = ToVector(object["types"],
                              [](Napi::Value element) {
                                const auto type = element.As<Napi::Object>();
                                return Tree::Type{Named<Tree::Tag>(ToText(type["tag"]), kTagNames),
                                                  ToTextOrEmpty(type["kind"]),
                                                  ToTextOrEmpty(type["detail"])};
                              }),
            .type_of = CopyUint32s(object["typeOf"]),
            .ends = CopyUint32s(object["ends"]),
            .indices = CopyUint32s(object["indices"])};
  const std::string keys = ToText(object["keys"]);
  JsonReader json(keys);
  json.ForEach('[', ']', [&] { tree.keys.Add(json.TakeValue()); });
  return tree;
}

Napi::Object FromTree(Napi::Env env, const DecodedTree& decoded) {
  const Tree& tree = decoded.tree;
  Napi::Object object = Napi::Object::New(env);
  object["types"] = FromVector(env, tree.types, [&](const Tree::Type& type) {
    Napi::Object fields = Napi::Object::New(env);
    fields["tag"] = kTagNames.at(static_cast<size_t>(type.tag));
    fields["kind"] = type.kind;
    if (!type.detail.empty()) fields["detail"] = type.detail;
    fields["arrayType"] = type.array_type;
    return fields;
  });
  object["typeOf"] = FromUint32s(env, tree.type_of);
  object["ends"] = FromUint32s(env, tree.ends);
  object["indices"] = FromUint32s(env, tree.indices);
  object["keys"] = decoded.keys;
  object["values"] = decoded.values;
  return object;
}

Napi::Value EncodeTree(const Napi::CallbackInfo& info) {
  const std::vector<std::string> names = ToVector(info[1], ToText);
  const auto name_of = [&](size_t array) -> std::string_view { return names.at(array); };
  return FromBytes(info.Env(), EncodeStructure(ToTree(info[0]), name_of));
}

// Each array gets a type of its own, whose number is that of its name.
Napi::Value DecodeTrees(const Napi::CallbackInfo& info) {
  std::vector<std::string> names;
  const auto find = [&](std::string_view name) {
    const auto number = static_cast<uint32_t>(names.size());
    names.emplace_back(name);
    return StoredLeaf{number, number};
  };
  Napi::Object file = FromTreeFile(info.Env(), DecodeTreeFile(AsText(ToView(info[0]).bytes), find));
  file["names"] = FromTexts(info.Env(), names);
  return file;
}

}  // namespace

OrbaxTree::Spec ToOrbaxTree(Napi::Value value) {
  const auto object = value.As<Napi::Object>();
  const auto to_type = [](Napi::Value element) {
    const auto fields = element.As<Napi::Object>();
    OrbaxTree::Type type{.value_type = ToTextOrEmpty(fields["valueType"]),
                         .sharding = ToTextOrEmpty(fields["sharding"]),
                         .is_reported = fields.Get("isReported").ToBoolean()};
    if (const Napi::Value number = fields["arrayType"]; !number.IsUndefined())
      type.array_type = static_cast<uint32_t>(ToSize(number));
    return type;
  };
  OrbaxTree::Spec spec{.tree = ToTree(value),
                       .types = ToVector(object["types"], to_type),
                       .is_root_a_leaf = ToBool(object["isRootALeaf"]),
                       .is_described = ToBool(object["isDescribed"])};
  for (const Napi::Object& key : ToVector(object["keyTexts"], std::mem_fn(&Napi::Value::ToObject)))
    spec.key_texts.emplace(ToSize(key["row"]), ToText(key["json"]));
  return spec;
}

Napi::Object FromTreeFile(Napi::Env env, const TreeFile& file) {
  Napi::Object object = Napi::Object::New(env);
  object["tree"] = FromTree(env, file.tree);
  object["metadata"] = FromTree(env, file.metadata);
  object["overlaps"] = file.overlaps;
  object["prngKeys"] = FromVector(env, file.prng_keys, [&](const auto& key) {
    Napi::Object fields = Napi::Object::New(env);
    fields["array"] = key.first;
    fields["json"] = key.second;
    return fields;
  });
  return object;
}

void ExportTrees(Napi::Object exports) {
  Export(exports, "tree", "encode", EncodeTree);
  Export(exports, "tree", "decodeFile", DecodeTrees);
}

}  // namespace tensorkeep::binding
