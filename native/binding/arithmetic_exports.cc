#include "binding/convert.h"
#include "binding/exports.h"
#include "codec/arithmetic.h"
#include "system/pages.h"

namespace tensorkeep::binding {
namespace {

Operand ToOperand(Napi::Value value) {
  const auto object = value.As<Napi::Object>();
  return {ToText(object["dtype"]), ToView(object["data"]).bytes};
}

MutableBytes ToResult(Napi::Value view) {
  const MutableBytes bytes = ToView(view).bytes;
  AdviseHugePages(HugePagesIn(bytes));
  return bytes;
}

Napi::Value FromDoubles(Napi::Env env, std::initializer_list<double> numbers) {
  return FromVector(env, numbers, [env](double number) { return Napi::Number::New(env, number); });
}

Napi::Value StatisticsOfView(const Napi::CallbackInfo& info) {
  const auto [min, max, sum, finite, nans, infinities] = StatisticsOf(ToOperand(info[0]));
  return FromDoubles(info.Env(), {min, max, sum, static_cast<double>(finite),
                                  static_cast<double>(nans), static_cast<double>(infinities)});
}

Napi::Value DistanceOfViews(const Napi::CallbackInfo& info) {
  const auto [largest, differing] =
      DistanceOf(ToOperand(info[0]), ToOperand(info[1]), ToDouble(info[2]), ToDouble(info[3]));
  return FromDoubles(info.Env(), {largest, static_cast<double>(differing)});
}

Napi::Value SumViews(const Napi::CallbackInfo& info) {
  const std::vector<double> weights = ToVector(info[1], ToDouble);
  WeightedSum(ToVector(info[0], ToOperand), weights, ToResult(info[2]));
  return {};
}

Napi::Value MultiplyViews(const Napi::CallbackInfo& info) {
  const auto product = info[2].As<Napi::Object>();
  const std::vector<size_t> shape = ToSizes(product["shape"]);
  MultiplyMatrices(ToOperand(info[0]), ToOperand(info[1]),
                   {shape.at(0), ToSize(info[3]), shape.at(1)}, ToText(product["dtype"]),
                   ToResult(product["data"]));
  return {};
}

}  // namespace

void ExportArithmetic(Napi::Object exports) {
  Export(exports, "view", "statistics", StatisticsOfView);
  Export(exports, "view", "distance", DistanceOfViews);
  Export(exports, "view", "weightedSum", SumViews);
  Export(exports, "view", "matmul", MultiplyViews);
}

}  // namespace tensorkeep::binding
