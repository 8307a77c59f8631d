#pragma once
#include <cstdlib>
namespace warpstep::cuda {
inline int tune(const char* name, int fallback) { const char* text = std::getenv(name); return text && *text ? std::atoi(text) : fallback; }
}
