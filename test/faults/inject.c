// Preloaded into Node by the tests beside it, to make the real addon's system calls go wrong.
// It acts on the engine's I/O threads only. The variable FAULT, which may change at any time, holds
// words of these kinds:
//
//   kill=N       SIGKILL the process at the N-th call
//   fail=N:E     fail the N-th call with errno E, and say so in the file FAULT_LOG
//   stop=N       SIGSTOP the process at the N-th call
//   published    SIGKILL the process once an exchange has put a checkpoint in place
//   flaky        interrupt every other call, and cut transfers short
//   no-pinning   refuse to lock memory, on any thread
//   no-exchange  refuse RENAME_EXCHANGE, as NFS does
//   open-files   refuse to rename a directory in which this process has a file open, like Windows
//   no-rename    refuse to rename or link anything, as Mountpoint does
//   no-locks=E   refuse flock with errno E
//   no-directory-rename=E
//                refuse to rename directories with errno E, as gcsfuse does
//   no-direct    refuse O_DIRECT at once; late-direct refuses only the transfers
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char* Word(const char* prefix) {
  char thread[16] = "";
  prctl(PR_GET_NAME, thread);
  if (strcmp(thread, "tensorkeep-io") != 0 || getenv("FAULT") == NULL) return NULL;
  const char* found = strstr(getenv("FAULT"), prefix);
  return found == NULL ? NULL : found + strlen(prefix);
}

// Counts a call, from 0 for each value of FAULT. Returns whether it is to fail, with errno set.
static int Strikes(const char* call) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static char counted_for[256];
  static int count;
  static __thread int interrupted;
  if (Word("") == NULL) return 0;
  pthread_mutex_lock(&mutex);
  if (strcmp(counted_for, Word("")) != 0) count = 0;
  snprintf(counted_for, sizeof counted_for, "%s", Word(""));
  const int number = count++;
  pthread_mutex_unlock(&mutex);

  if (Word("kill=") && atoi(Word("kill=")) == number) raise(SIGKILL);
  if (Word("stop=") && atoi(Word("stop=")) == number) raise(SIGSTOP);
  if (Word("fail=") && atoi(Word("fail=")) == number) {
    FILE* log = fopen(getenv("FAULT_LOG"), "w");
    fputs(call, log);
    fclose(log);
    errno = atoi(strchr(Word("fail="), ':') + 1);
    return 1;
  }
  if (Word("flaky") && (interrupted = !interrupted)) return errno = EINTR;
  return 0;
}

static int Refuses(int error) {
  errno = error;
  return -1;
}

static int RefusesDirect(int fd) { return Word("late-direct") && (fcntl(fd, F_GETFL) & O_DIRECT); }

static size_t Shortened(size_t size) { return Word("flaky") && size > 1 ? size * 2 / 3 : size; }

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return Strikes("open") ? -1 : REAL(open64)(path, flags, mode);
}

int fcntl64(int fd, int command, ...) {
  va_list rest;
  va_start(rest, command);
  const long argument = va_arg(rest, long);
  va_end(rest);
  if (command == F_SETFL && (argument & O_DIRECT) && Word("no-direct")) return Refuses(EINVAL);
  return REAL(fcntl64)(fd, command, argument);
}

long syscall(long number, ...) {
  static long (*real)(long, ...);
  if (real == NULL) real = REAL(syscall);
  long a[6];
  va_list rest;
  va_start(rest, number);
  for (int i = 0; i < 6; ++i) a[i] = va_arg(rest, long);
  va_end(rest);
  const int lacks_exchange =
      Word("no-exchange") || Word("no-directory-rename") || Word("no-rename");
  if (number == SYS_renameat2 && lacks_exchange) return Refuses(EINVAL);
  if (number == SYS_renameat2 && Strikes("exchange")) return -1;
  const long result = real(number, a[0], a[1], a[2], a[3], a[4], a[5]);
  if (number == SYS_renameat2 && Word("published")) raise(SIGKILL);
  return result;
}

ssize_t pwrite64(int fd, const void* bytes, size_t size, off64_t offset) {
  if (RefusesDirect(fd)) return Refuses(EINVAL);
  return Strikes("write") ? -1 : REAL(pwrite64)(fd, bytes, Shortened(size), offset);
}

ssize_t pread64(int fd, void* bytes, size_t size, off64_t offset) {
  if (RefusesDirect(fd)) return Refuses(EINVAL);
  return Strikes("read") ? -1 : REAL(pread64)(fd, bytes, Shortened(size), offset);
}

int mlock2(const void* start, size_t size, unsigned flags) {
  if (getenv("FAULT") != NULL && strstr(getenv("FAULT"), "no-pinning")) return Refuses(ENOMEM);
  return REAL(mlock2)(start, size, flags);
}

int fsync(int fd) { return Strikes("sync") ? -1 : REAL(fsync)(fd); }

int flock(int fd, int operation) {
  if (Word("no-locks=")) return Refuses(atoi(Word("no-locks=")));
  return Strikes("lock") ? -1 : REAL(flock)(fd, operation);
}

int link(const char* from, const char* to) {
  return Word("no-directory-rename") || Word("no-rename") ? Refuses(ENOSYS) : REAL(link)(from, to);
}

int mkdir(const char* path, mode_t mode) { return Strikes("mkdir") ? -1 : REAL(mkdir)(path, mode); }

static int HasFileOpenIn(const char* directory) {
  DIR* const descriptors = opendir("/proc/self/fd");
  const size_t length = strlen(directory);
  int found = 0;
  for (const struct dirent* entry; !found && (entry = readdir(descriptors)) != NULL;) {
    char path[PATH_MAX] = "";
    readlinkat(dirfd(descriptors), entry->d_name, path, sizeof path - 1);
    found = strncmp(path, directory, length) == 0 && path[length] == '/';
  }
  closedir(descriptors);
  return found;
}

int rename(const char* from, const char* to) {
  struct stat status;
  if (lstat(from, &status) == 0) {
    if (Word("no-rename")) return Refuses(ENOSYS);
    if (Word("no-directory-rename=") && S_ISDIR(status.st_mode))
      return Refuses(atoi(Word("no-directory-rename=")));
  }
  // On Windows the engine waits for the file to be closed. Here that has to be done for it.
  for (int waited_ms = 0; Word("open-files") && HasFileOpenIn(from); ++waited_ms) {
    if (waited_ms == 3000) return Refuses(ETXTBSY);  // On Linux, EBUSY means a mount point.
    usleep(1000);
  }
  return Strikes("rename") ? -1 : REAL(rename)(from, to);
}

int unlink(const char* path) { return Strikes("unlink") ? -1 : REAL(unlink)(path); }

int rmdir(const char* path) { return Strikes("rmdir") ? -1 : REAL(rmdir)(path); }
