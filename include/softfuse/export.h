#pragma once

#define SOFTFUSE_API __attribute__((visibility("default")))
