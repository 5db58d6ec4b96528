// What the scheduler asks of the tensor cores.
#pragma once

namespace torchragged::emulator {

void reset_products();
void expect_no_running_product();

}  // namespace torchragged::emulator
