#include <algorithm>

#include "binding/buffer_pin.h"
#include "binding/client.h"
#include "binding/convert.h"
#include "binding/exports.h"
#include "binding/mailbox.h"
#include "storage/service_store.h"
#include "system/service.h"

namespace tensorkeep::binding {
namespace {

// Each function takes the name of a service, and then the number of a worker or of a request.
Service& ServiceOf(const Napi::CallbackInfo& info) { return Service::Named(ToText(info[0])); }
uint32_t ToNumber(Napi::Value value) { return static_cast<uint32_t>(ToSize(value)); }

// V8 counts lent memory as this thread's, and would collect garbage for every 64 MB of it. So the
// count is corrected by `bytes`, which are negative as a loan ends. After Node 22 it is left alone,
// since V8 then ends the process if a correction takes it below zero.
void CountAsLent(Napi::Env env, int64_t bytes) {
  if (Napi::VersionManagement::GetNodeVersion(env)->major > 22) return;
  int64_t total = 0;
  napi_adjust_external_memory(env, -bytes, &total);
}

// Retires a worker when the environment of this thread goes away, however that comes about. By
// then Node has closed the sockets of this thread, and ended the threads that it has started.
void RetireAtExit(Napi::Env env, Service& service, uint32_t worker) {
  env.AddCleanupHook([&service, worker] {
    service.Retire(worker, {Code::kIo, "the worker thread that served the request has ended"},
                   /*has_ended=*/true);
  });
}

Napi::Value ExpectWorker(const Napi::CallbackInfo& info) {
  const uint32_t worker = ServiceOf(info).Expect();
  RetireAtExit(info.Env(), ServiceOf(info), worker);  // It ends with its parent, attached or not.
  return FromSize(info.Env(), worker);
}

Napi::Value AttachWorker(const Napi::CallbackInfo& info) {
  const auto mailbox = Mailbox::Open(info[2].As<Napi::Function>());
  Napi::Env env = info.Env();
  RetireAtExit(env, ServiceOf(info), ToNumber(info[1]));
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
  object["isAborted"] = ServiceOf(info).IsAborted(ToNumber(info[2]));
  return object;
}

// From the request's input if it has one, or else to its output.
Napi::Value CopyRequestBytes(const Napi::CallbackInfo& info) {
  const size_t offset = ToSize(info[2]);
  const MutableBytes view = ToView(info[3]).bytes;
  const auto copy = [&](const ServiceRequest& request) {
    const size_t size = request.input.empty() ? request.output.size() : request.input.size();
    if (offset > size || view.size() > size - offset)
      throw Error(Code::kInvalidArgument, "the bytes lie outside those of the request");
    if (request.input.empty()) {
      std::copy_n(view.data(), view.size(), request.output.data() + offset);
    } else {
      std::copy_n(request.input.data() + offset, view.size(), view.data());
    }
  };
  return Napi::Boolean::New(info.Env(), ServiceOf(info).Use(ToNumber(info[1]), copy));
}

// Lends the request's input if it has one, or else its output. Gives nothing where the runtime
// cannot be relied on to end the loan: one that only imitates V8, or one that forbids buffers of
// foreign memory.
Napi::Value LendRequestBytes(const Napi::CallbackInfo& info) {
  const auto request =
      CanPinBuffers(info.Env()) ? ServiceOf(info).Lend(ToNumber(info[1])) : nullptr;
  if (!request) return {};
  const Bytes bytes = request->input.empty() ? request->output : request->input;
  napi_value buffer = nullptr;
  const napi_status status = napi_create_external_arraybuffer(
      info.Env(), const_cast<uint8_t*>(bytes.data()), bytes.size(), nullptr, nullptr, &buffer);
  if (status != napi_ok) return {};
  CountAsLent(info.Env(), std::ssize(bytes));
  return {info.Env(), buffer};
}

Napi::Value AnswerRequest(const Napi::CallbackInfo& info) {
  if (info[3].IsArrayBuffer()) {
    auto lent = info[3].As<Napi::ArrayBuffer>();
    CountAsLent(info.Env(), -static_cast<int64_t>(lent.ByteLength()));
    lent.Detach();
  }
  const auto answer = info[2].As<Napi::Object>();
  ServiceOutcome outcome;
  if (answer.Has("code")) {
    outcome.error = ToError(answer);
  } else {
    outcome.reply = {ToVector(answer["texts"], ToText), ToVector(answer["numbers"], ToDouble)};
  }
  ServiceOf(info).Answer(ToNumber(info[1]), std::move(outcome));
  return {};
}

Napi::Value Ask(const Napi::CallbackInfo& info) {
  const auto texts = std::make_shared<std::vector<std::string>>();
  ServiceRequest request{
      ToText(info[1]), ToVector(info[2], ToText),
      ToVector(info[3], [](Napi::Value value) { return static_cast<double>(ToSize(value)); })};
  Operation operation;
  operation.job = std::make_shared<CallJob>(ServiceTask(
      Service::Named(ToText(info[0])),
      [request = std::move(request)] { return ServiceRequest(request); },
      [texts](ServiceOutcome outcome) {
        *texts = std::move(outcome.reply.texts);
        return outcome.error;
      }));
  operation.result = [texts](Napi::Env env) { return FromTexts(env, *texts); };
  return Client::Of(info.Env()).Start(info.Env(), std::move(operation));
}

Napi::Value SetStoreSettings(const Napi::CallbackInfo& info) {
  ConfigureStore(ToText(info[0]),
                 {ToText(info[1]), std::chrono::milliseconds(ToSize(info[2])), ToSize(info[3])});
  return {};
}

}  // namespace

void ExportServices(Napi::Object exports) {
  Export(exports, "service", "expectWorker", ExpectWorker);
  Export(exports, "service", "attachWorker", AttachWorker);
  Export(exports, "service", "retireWorker", RetireWorker);
  Export(exports, "service", "hasWorker", HasWorker);
  Export(exports, "service", "takeRequest", TakeRequest);
  Export(exports, "service", "copyRequestBytes", CopyRequestBytes);
  Export(exports, "service", "lendRequestBytes", LendRequestBytes);
  Export(exports, "service", "answerRequest", AnswerRequest);
  Export(exports, "service", "ask", Ask);
  Export(exports, "service", "configureStore", SetStoreSettings);
}

}  // namespace tensorkeep::binding
