#include "cuda/runtime/virtual_memory.h"

#include "core/device.h"
#include "cuda/runtime/driver.h"

namespace warpstep::cuda {
namespace {

template <class Undo>
std::shared_ptr<void> undoneBy(Undo* undo, int device, CUdeviceptr address, size_t bytes) {
  return {reinterpret_cast<void*>(address), [=](void*) {
            ignoringErrors([&] { activate(device); });
            undo(address, bytes);
          }};
}

}  // namespace

std::shared_ptr<void> reserveDeviceAddresses(int device, size_t bytes) {
  const Driver& driver = Driver::load();
  activate(device);
  CUdeviceptr range = 0;
  if (!driver.wasGranted(driver.reserveAddresses(&range, bytes, kPageBytes, 0, 0))) return nullptr;
  return undoneBy(driver.freeAddresses, device, range, bytes);
}

std::shared_ptr<void> mapDevicePages(int device, char* address, size_t bytes) {
  const Driver& driver = Driver::load();
  activate(device);
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  CUmemGenericAllocationHandle pages{};
  if (!driver.wasGranted(driver.createPages(&pages, bytes, &properties, 0))) return nullptr;
  const auto start = reinterpret_cast<CUdeviceptr>(address);
  const CUresult mapped = driver.map(start, bytes, 0, pages, 0);
  // From here on the mapping alone keeps the pages.
  driver.releasePages(pages);
  if (!driver.wasGranted(mapped)) return nullptr;
  auto mapping = undoneBy(driver.unmap, device, start, bytes);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return driver.wasGranted(driver.setAccess(start, bytes, &access, 1)) ? mapping : nullptr;
}

}  // namespace warpstep::cuda
