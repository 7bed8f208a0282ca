#include <bit>

#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "probe/gpu_loop.h"
#include "probe/probes.h"

namespace tensorkeep::binding {
namespace {

std::vector<Bytes> ToRanges(Napi::Value views) {
  return ToVector(views, [](Napi::Value view) { return Bytes(ToView(view).bytes); });
}

Napi::Value TimeMemcpy(const Napi::CallbackInfo& info) {
  return Napi::Number::New(
      info.Env(), probe::TimeMemcpy(ToRanges(info[0]), ToView(info[1]).bytes, ToSize(info[2])));
}

Napi::Value TimeDurableWrite(const Napi::CallbackInfo& info) {
  return Napi::Number::New(
      info.Env(), probe::TimeDurableWrite(ToText(info[0]), ToSize(info[1]), ToSize(info[2])));
}

Napi::Value TimeColdRead(const Napi::CallbackInfo& info) {
  return Napi::Number::New(info.Env(), probe::TimeColdRead(ToText(info[0])));
}

Napi::Value TimeCodec(const Napi::CallbackInfo& info) {
  const probe::CodecTimes times = probe::TimeCodec(ToView(info[0]).bytes, ToSize(info[1]));
  Napi::Object object = Napi::Object::New(info.Env());
  object["encodeMs"] = times.encode_ms;
  object["decodeMs"] = times.decode_ms;
  object["storedBytes"] = FromSize(info.Env(), times.stored_bytes);
  return object;
}

Napi::Value TimeMerge(const Napi::CallbackInfo& info) {
  return Napi::Number::New(info.Env(),
                           probe::TimeMerge(ObjectAt<const SavePlan>(info[0]), ToText(info[1])));
}

Napi::Value WarmFreeMemory(const Napi::CallbackInfo& info) {
  probe::WarmFreeMemory(ToSize(info[0]));
  return {};
}

Napi::Value DropFromPageCache(const Napi::CallbackInfo& info) {
  return Napi::Boolean::New(info.Env(), probe::DropFromPageCache(ToText(info[0])));
}

Napi::Value NewGpuLoop(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  auto loop = std::make_shared<probe::GpuLoop>(static_cast<int>(ToSize(info[0])), ToSize(info[1]));
  Napi::Object object = Napi::Object::New(env);
  object["state"] = Napi::BigInt::New(env, uint64_t{loop->state()});
  object["stream"] = Napi::BigInt::New(env, std::bit_cast<uint64_t>(loop->stream()));
  object["isDouble"] = probe::GpuLoop::DriverIsTestDouble();
  object["handle"] = NewHandle(env, std::shared_ptr<void>(std::move(loop)));
  return object;
}

Napi::Value RunGpuLoop(const Napi::CallbackInfo& info) {
  using probe::GpuLoop;
  constexpr std::array kActions = {&GpuLoop::Operate, &GpuLoop::StartClearing,
                                   &GpuLoop::CopyToPinned};
  const auto action =
      Named<size_t>(ToText(info[1]), std::array{"operate", "startClearing", "copyToPinned"});
  std::invoke(kActions.at(action), std::static_pointer_cast<GpuLoop>(ObjectAt<void>(info[0])));
  return {};
}

}  // namespace

void ExportProbes(Napi::Object exports) {
  const auto probes = Napi::Object::New(exports.Env());
  exports["probes"] = probes;
  Export(probes, "timeMemcpy", TimeMemcpy);
  Export(probes, "timeDurableWrite", TimeDurableWrite);
  Export(probes, "timeColdRead", TimeColdRead);
  Export(probes, "timeCodec", TimeCodec);
  Export(probes, "timeMerge", TimeMerge);
  Export(probes, "newGpuLoop", NewGpuLoop);
  Export(probes, "runGpuLoop", RunGpuLoop);
  Export(probes, "warmFreeMemory", WarmFreeMemory);
  Export(probes, "dropFromPageCache", DropFromPageCache);
}

}  // namespace tensorkeep::binding
