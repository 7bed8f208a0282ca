// An addon through which tests play the framework: call(symbol, ...arguments) calls a function of
// libcuda.so.1 whose parameters are all integers or pointers, given as bigints and typed arrays.
#include <dlfcn.h>
#include <node_api.h>

typedef uint64_t (*Function)(uint64_t, uint64_t, uint64_t, uint64_t);

static napi_value Call(napi_env env, napi_callback_info info) {
  napi_value values[5];
  size_t count = 5;
  napi_get_cb_info(env, info, &count, values, NULL, NULL);
  char symbol[64] = "";
  napi_get_value_string_utf8(env, values[0], symbol, sizeof symbol, NULL);
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  const Function function = library ? (Function)dlsym(library, symbol) : NULL;
  if (!function) {
    napi_throw_error(env, NULL, dlerror());
    return NULL;
  }
  uint64_t arguments[4] = {0};
  for (size_t i = 0; i < 4; ++i) {
    void* data = NULL;
    bool lossless = false;
    if (napi_get_typedarray_info(env, values[i + 1], NULL, NULL, &data, NULL, NULL) == napi_ok) {
      arguments[i] = (uintptr_t)data;
    } else {
      napi_get_value_bigint_uint64(env, values[i + 1], &arguments[i], &lossless);
    }
  }
  napi_value result = NULL;
  napi_create_bigint_uint64(env, function(arguments[0], arguments[1], arguments[2], arguments[3]),
                            &result);
  return result;
}

NAPI_MODULE_INIT() {
  napi_create_function(env, "call", NAPI_AUTO_LENGTH, Call, NULL, &exports);
  return exports;
}
