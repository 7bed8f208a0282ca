#include <algorithm>

#include "binding/convert.h"
#include "binding/exports.h"
#include "binding/mailbox.h"
#include "system/service.h"

namespace tensorkeep::binding {
namespace {

// Each function takes the name of a service, and then the number of a worker or of a request.
Service& ServiceOf(const Napi::CallbackInfo& info) { return Service::Named(ToText(info[0])); }
uint32_t ToNumber(Napi::Value value) { return static_cast<uint32_t>(ToSize(value)); }

// The reverse of FromError.
Error ToError(Napi::Value value) {
  const auto failure = value.As<Napi::Object>();
  return {CodeNamed(ToText(failure["code"])), ToText(failure["message"])};
}

// Retires a worker when the environment of this thread goes away, however that comes about.
void RetireAtExit(Napi::Env env, Service& service, uint32_t worker) {
  env.AddCleanupHook([&service, worker] {
    service.Retire(worker, {Code::kIo, "the worker thread that served the request has ended"});
  });
}

Napi::Value ExpectWorker(const Napi::CallbackInfo& info) {
  const uint32_t worker = ServiceOf(info).Expect();
  RetireAtExit(info.Env(), ServiceOf(info), worker);  // It ends with its parent, attached or not.
  return FromSize(info.Env(), worker);
}

Napi::Value WatchWorker(const Napi::CallbackInfo& info) {
  RetireAtExit(info.Env(), ServiceOf(info), ToNumber(info[1]));
  return {};
}

Napi::Value AttachWorker(const Napi::CallbackInfo& info) {
  const auto mailbox = std::make_shared<Mailbox>(info[2].As<Napi::Function>());
  Napi::Env env = info.Env();
  env.AddCleanupHook([mailbox] { mailbox->Close(); });
  const auto notify = [mailbox](uint32_t request) { mailbox->Post(request); };
  mailbox->KeepAlive(env, ServiceOf(info).Attach(ToNumber(info[1]), notify));
  return {};
}

Napi::Value RetireWorker(const Napi::CallbackInfo& info) {
  ServiceOf(info).Retire(ToNumber(info[1]), ToError(info[2]));
  return {};
}

Napi::Value HasWorker(const Napi::CallbackInfo& info) {
  return Napi::Boolean::New(info.Env(), ServiceOf(info).Has(ToNumber(info[1])));
}

Napi::Value TakeRequest(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const auto request = ServiceOf(info).Take(ToNumber(info[1]), ToNumber(info[2]));
  if (!request) return {};
  Napi::Object object = Napi::Object::New(env);
  object["verb"] = request->verb;
  object["texts"] = FromVector(env, request->texts, std::identity());
  object["numbers"] = FromVector(env, request->numbers, std::identity());
  object["inputSize"] = FromSize(env, request->input.size());
  object["outputSize"] = FromSize(env, request->output.size());
  return object;
}

template <typename Span>
Span Within(Span memory, size_t offset, size_t size) {
  if (offset > memory.size() || size > memory.size() - offset)
    throw Error(Code::kInvalidArgument, "the bytes lie outside those of the request");
  return memory.subspan(offset, size);
}

Napi::Value ReadInput(const Napi::CallbackInfo& info) {
  const size_t offset = ToSize(info[2]);
  const MutableBytes into = ToView(info[3]).bytes;
  const auto copy = [&](const ServiceRequest& request) {
    std::ranges::copy(Within(request.input, offset, into.size()), into.begin());
  };
  return Napi::Boolean::New(info.Env(), ServiceOf(info).Use(ToNumber(info[1]), copy));
}

Napi::Value WriteOutput(const Napi::CallbackInfo& info) {
  const size_t offset = ToSize(info[2]);
  const Bytes from = ToView(info[3]).bytes;
  const auto copy = [&](const ServiceRequest& request) {
    std::ranges::copy(from, Within(request.output, offset, from.size()).begin());
  };
  return Napi::Boolean::New(info.Env(), ServiceOf(info).Use(ToNumber(info[1]), copy));
}

Napi::Value AnswerRequest(const Napi::CallbackInfo& info) {
  const auto to_double = [](Napi::Value value) { return value.As<Napi::Number>().DoubleValue(); };
  ServiceReply reply{ToVector(info[2], ToText), ToVector(info[3], to_double)};
  if (!info[4].IsUndefined()) reply.bytes = AsText(ToView(info[4]).bytes);
  ServiceOf(info).Answer(ToNumber(info[1]), {.reply = std::move(reply)});
  return {};
}

Napi::Value FailRequest(const Napi::CallbackInfo& info) {
  ServiceOf(info).Answer(ToNumber(info[1]), {.error = ToError(info[2])});
  return {};
}

}  // namespace

void ExportServices(Napi::Object exports) {
  Export(exports, "expectWorker", ExpectWorker);
  Export(exports, "watchWorker", WatchWorker);
  Export(exports, "attachWorker", AttachWorker);
  Export(exports, "retireWorker", RetireWorker);
  Export(exports, "hasWorker", HasWorker);
  Export(exports, "takeRequest", TakeRequest);
  Export(exports, "readInput", ReadInput);
  Export(exports, "writeOutput", WriteOutput);
  Export(exports, "answerRequest", AnswerRequest);
  Export(exports, "failRequest", FailRequest);
}

}  // namespace tensorkeep::binding
