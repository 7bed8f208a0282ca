#pragma once

#include <array>
#include <string_view>

#include "storage/object_store.h"

namespace tensorkeep {

inline constexpr std::array<std::string_view, 3> kStoreSchemes = {"s3", "gs", "az"};

struct StoreSettings {
  std::string options = "{}";  // Only the service reads them. They may hold secrets.
  std::chrono::milliseconds lease = std::chrono::seconds(30);
  size_t max_connections = 0;  // 0 unless the user has set it.
};

// The store for the URLs of a scheme, through the service of lib/stores/service.ts. Never
// destroyed.
ObjectStore& StoreFor(std::string_view scheme);

// Configures all requests from now on.
void ConfigureStore(std::string_view scheme, StoreSettings settings);

size_t MaxConnectionsOf(std::string_view scheme);

}  // namespace tensorkeep
