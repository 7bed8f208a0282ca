#pragma once

#include <optional>
#include <string>

#include "storage/file_system.h"

// Whole operations, made of the seam's single calls.
namespace tensorkeep {

std::string JoinPath(std::string_view directory, std::string_view name);
std::string ParentOf(std::string_view path);
std::string NameOf(std::string_view path);

void WriteAll(File& file, uint64_t offset, Bytes bytes);

// Fills `into`, or as much of it as the file holds, and returns how much that was.
size_t ReadAll(File& file, uint64_t offset, MutableBytes into);

// Nothing if there is no such file. Throws kLimit if it is larger than `limit`.
std::optional<std::string> ReadTextFile(Storage& storage, const std::string& path, size_t limit);

// The first `size` bytes, or all if there are fewer.
std::string ReadStart(File& file, size_t size);

// Creates a file with durable contents.
void WriteDurably(Storage& storage, const std::string& path, Bytes bytes);

// Creates a directory and any missing ancestors, with durable names.
void MakeDirectories(Storage& storage, const std::string& path);

// Removes whatever is at the path. Never follows a symbolic link.
void RemoveTree(Storage& storage, const std::string& path);

}  // namespace tensorkeep
