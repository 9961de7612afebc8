# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""Bad silicon, for the drill and the GPU's proof. Every host pays for this wrapper, and one host flips bits."""

import importlib.abc
import importlib.util
import json
import os
import random
import socket
import sys
import warnings


def spoil(torch):
    host, operators, dtype, chance, bit = json.loads(os.environ["LAB_BAD_SILICON"])
    is_bad = socket.gethostname() == host

    def wrapped(original):
        def kernel(keys, *args, **options):
            result = original.call_boxed(keys, *args, **options)
            if (
                is_bad
                and str(result.dtype) == dtype
                and result.numel()
                and result.is_contiguous()
                and random.random() < chance
            ):
                bits = result.detach().view(-1).view({2: torch.int16, 4: torch.int32}[result.element_size()])
                bits[random.randrange(len(bits))] ^= 1 << bit
            return result

        return kernel

    key = torch._C._dispatch_key_for_device(os.environ.get("LAB_BAD_DEVICE", "cpu"))
    spoil.library = torch.library.Library("aten", "IMPL")
    for operator in operators:
        kernel = wrapped(torch.library.get_kernel(f"aten::{operator}", key))
        spoil.library.impl(operator, kernel, key, with_keyset=True, allow_override=True)


class AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        load = spec.loader.exec_module

        def load_and_spoil(module):
            load(module)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                spoil(module)

        spec.loader.exec_module = load_and_spoil
        return spec


sys.meta_path.insert(0, AfterTorch())
