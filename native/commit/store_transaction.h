#pragma once

#include "commit/transaction.h"
#include "storage/object_store.h"

namespace tensorkeep {

// `source` reads the same store.
std::unique_ptr<Transaction> NewStoreTransaction(Source& source, ObjectStore& store,
                                                 std::string path, Transaction::Options options);

}  // namespace tensorkeep
