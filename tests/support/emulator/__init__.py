"""Running Triton's compiled PTX on a CPU, with tensors on a second device that acts like CUDA's.

    ptx.py         turns a kernel's PTX into steps
    arithmetic.py  says in C what each arithmetic opcode computes, with the help of values.h
    machine.c      runs the steps a warp at a time, and checks every access to memory
    driver.py      is the Triton driver that sends launches there
    device.py      is the second device, which also lists its operations and synchronisations

It sees what the interpreter cannot: layouts, the compiler's own barriers, vector accesses and fused
multiply-adds. It does not see ptxas, streams, graph capture or time. Triton must not be in
interpreter mode, so this needs a process with TRITON_INTERPRET=0.
"""
