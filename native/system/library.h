#pragma once

// The seam for shared libraries.
namespace tensorkeep {

// Loads a library for the life of the process. Null if there is none of that name.
void* OpenLibrary(const char* name);

// Null if the library does not export it.
void* FindSymbol(void* library, const char* name);

// Finds a symbol of the program that has loaded this code, such as Node.
void* FindHostSymbol(const char* name);

// Keeps the library that this code is in loaded until the process ends.
void StayLoaded();

}  // namespace tensorkeep
