// The whole C++ interface.
#pragma once

#include "softfuse/attention.h"
#include "softfuse/context.h"
#include "softfuse/divergence.h"
#include "softfuse/library.h"
#include "softfuse/log_probs.h"
#include "softfuse/loss.h"
#include "softfuse/mask.h"
#include "softfuse/merge.h"
#include "softfuse/paged.h"
#include "softfuse/tensor.h"
