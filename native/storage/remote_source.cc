#include "storage/remote_source.h"

#include <algorithm>
#include <utility>

#include "storage/file_system.h"
#include "storage/files.h"
#include "system/service.h"

namespace tensorkeep {
namespace {

ServiceReply AskRemote(ServiceRequest request) {
  const std::string& path = request.texts.at(0);
  std::string_view rest = std::string_view(path).substr(StorageNameOf(path).size() + 1);
  Service& service = Service::Named(std::string(TakeUntil(rest, '/')));
  return service.Call(std::move(request));
}

// A reply's numbers are a FileInfo::Kind and a size.
FileInfo InfoIn(const ServiceReply& reply) {
  return {.kind = static_cast<FileInfo::Kind>(static_cast<int>(reply.numbers.at(0))),
          .size = static_cast<uint64_t>(reply.numbers.at(1))};
}

class RemoteFile : public ReadOnlyFile {
 public:
  RemoteFile(std::string path, uint64_t size) : path_(std::move(path)), size_(size) {}

  size_t ReadSome(uint64_t offset, MutableBytes into) override {
    if (offset >= size_ || into.empty()) return 0;
    into = into.first(std::min<uint64_t>(into.size(), size_ - offset));
    AskRemote({"read", {path_}, {static_cast<double>(offset)}, {}, into});
    return into.size();
  }

  uint64_t size() const override { return size_; }

 private:
  const std::string path_;
  const uint64_t size_;
};

class Remote : public Source {
 public:
  std::unique_ptr<File> Open(const std::string& path, Caching caching) override {
    const ServiceReply reply = AskRemote({"stat", {path}});
    const FileInfo info = InfoIn(reply);
    if (info.kind != FileInfo::Kind::kOther) return nullptr;
    // The reply names the file's copy in a cache, if there is one.
    if (!reply.texts.empty()) return LocalFileSystem().Open(reply.texts[0], caching);
    return std::make_unique<RemoteFile>(path, info.size);
  }

  FileInfo Stat(const std::string& path) override { return InfoIn(AskRemote({"stat", {path}})); }

  std::vector<std::string> List(const std::string& directory) override {
    return AskRemote({"list", {directory}}).texts;
  }

  Location Locate(const std::string& path) override {
    return {path, InfoIn(AskRemote({"locate", {path}}))};
  }
};

}  // namespace

Source& RemoteSource() {
  static auto* const source = new Remote;
  return *source;
}

}  // namespace tensorkeep
