#include "binding/convert.h"
#include "binding/devices.h"
#include "binding/exports.h"
#include "scheduler/device_job.h"
#include "system/thread.h"

namespace tensorkeep::binding {
namespace {

// A turn on a device and the memory that goes with it, on its way to a worker thread.
struct Loan {
  std::shared_ptr<Turn> turn;
  std::vector<std::shared_ptr<Memory>> memories;
};

class Loans {
 public:
  static Loans& Shared() {
    static auto* const loans = new Loans;
    return *loans;
  }

  size_t Add(Loan loan) {
    const std::lock_guard lock(mutex_);
    loans_.emplace(++last_, std::move(loan));
    return last_;
  }

  std::optional<Loan> Find(size_t token) {
    const std::lock_guard lock(mutex_);
    const auto found = loans_.find(token);
    return found == loans_.end() ? std::nullopt : std::optional(found->second);
  }

  void End(size_t token) {
    std::unique_lock lock(mutex_);
    const auto ended = loans_.extract(token);
    lock.unlock();
    if (!ended.empty()) ended.mapped().turn->End();
  }

 private:
  std::mutex mutex_;
  std::map<size_t, Loan> loans_;
  size_t last_ = 0;
};

Napi::Value ReserveTurn(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  Client& client = Client::Of(env);
  Loan loan{std::make_shared<Turn>(), ToVector(info[1], [&](Napi::Value handle) {
              return client.memories.At(handle).memory();
            })};
  Operation operation;
  operation.job = loan.turn->NewJob(CpuDeviceAt(ToSize(info[0])));
  const size_t token = Loans::Shared().Add(std::move(loan));
  operation.on_detach = [token] { Loans::Shared().End(token); };
  Napi::Object object = Napi::Object::New(env);
  object["token"] = FromSize(env, token);
  object["handle"] = client.Start(env, std::move(operation));
  return object;
}

Napi::Value AwaitTurn(const Napi::CallbackInfo& info) {
  const Napi::Env env = info.Env();
  const std::optional<Loan> loan = Loans::Shared().Find(ToSize(info[0]));
  if (!loan) throw Error(Code::kAborted, "the call was given up");
  if (!loan->turn->WaitFor(std::chrono::milliseconds(ToSize(info[1])))) return {};
  return FromVector(env, loan->memories, [&](const std::shared_ptr<Memory>& memory) {
    return Client::Of(env).memories.Add(DeviceMemory(memory));
  });
}

Napi::Value EndTurn(const Napi::CallbackInfo& info) {
  Loans::Shared().End(ToSize(info[0]));
  return {};
}

Napi::Value KeepThreadOn(const Napi::CallbackInfo& info) {
  KeepThisThreadOn(ToSizes(info[0]));
  return {};
}

Napi::Value RaiseAtExit(const Napi::CallbackInfo& info) {
  const View view = ToView(info[0]);
  if (view.bytes.size() < sizeof(int32_t))
    throw Error(Code::kInvalidArgument, "a flag needs four bytes");
  Client::Of(info.Env()).at_exit = [flag = reinterpret_cast<int32_t*>(view.bytes.data()),
                                    pin = PinBuffer(view.buffer)] {
    __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
  };
  return {};
}

}  // namespace

void ExportDispatch(Napi::Object exports) {
  Export(exports, "reserveTurn", ReserveTurn);
  Export(exports, "awaitTurn", AwaitTurn);
  Export(exports, "endTurn", EndTurn);
  Export(exports, "keepThreadOn", KeepThreadOn);
  Export(exports, "raiseAtExit", RaiseAtExit);
}

}  // namespace tensorkeep::binding
