#pragma once

#include <algorithm>

#include "core/device.h"
#include "math/table.h"

namespace warpstep {

// Owns a TableView's memory. JavaScript gets no view of it, so the pointers in it stay the ones that were checked.
template <class Entry>
class Table : public Resource {
 public:
  const TableView<Entry>& view(Stream& stream) {
    require(&stream.device() == device_, "the table and the stream are on different devices");
    stream.use(*this);
    return view_;
  }

  // Sends the entries to the device now, also during a capture. Empty ones are left out.
  void upload(Stream& stream, std::vector<Entry> entries) {
    entries.erase(std::remove_if(entries.begin(), entries.end(), [](const Entry& entry) { return entry.size == 0; }),
                  entries.end());
    std::vector<int32_t> owners;
    for (size_t index = 0; index < entries.size(); ++index) {
      const int64_t end = owners.size() + divideUp(entries[index].size, kChunkSize);
      require(end <= INT32_MAX, "too many elements for one table");
      entries[index].firstChunk = int32_t(owners.size());
      owners.resize(end, int32_t(index));
    }
    const size_t entryBytes = entries.size() * sizeof(Entry);
    std::vector<char> image(entryBytes + owners.size() * sizeof(int32_t));
    std::copy_n(reinterpret_cast<const char*>(entries.data()), entryBytes, image.begin());
    std::copy_n(reinterpret_cast<const char*>(owners.data()), image.size() - entryBytes, image.begin() + entryBytes);

    Stream& home = stream.uncaptured();
    const auto buffer = home.device().allocate(home, image.size());
    home.use(*buffer);
    if (!image.empty()) home.upload(buffer->data(), image.data(), image.size());
    addMember(*buffer);
    device_ = &home.device();
    view_ = {reinterpret_cast<const Entry*>(buffer->data()),
             reinterpret_cast<const int32_t*>(buffer->data() + entryBytes), int32_t(entries.size()),
             int32_t(owners.size())};
    // Other streams must wait for the upload.
    uploaded_ = home.record();
  }

 private:
  void beforeFirstUse(Stream& stream) override { stream.wait(*uploaded_); }

  Device* device_ = nullptr;
  TableView<Entry> view_{};
  std::shared_ptr<Event> uploaded_;
};

}  // namespace warpstep
