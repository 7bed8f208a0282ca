#pragma once

#include "format/step_reader.h"
#include "storage/object_store.h"

namespace tensorkeep {

// The names directly in a directory, sorted and without any save's scratch, from a listing of it.
std::vector<std::string> NamesAmong(std::span<const ObjectInfo> objects,
                                    const std::string& directory);

// Reads a whole step of ours that no save or removal is at work on, in three round trips: a
// listing, the small files, and the same listing again. Nothing for anything else.
std::optional<StepFiles> ReadStepAtRest(ObjectStore& store, const std::string& path);

}  // namespace tensorkeep
