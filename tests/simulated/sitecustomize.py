# Copyright the seatrial contributors
# SPDX-License-Identifier: MIT-0
"""With this folder on PYTHONPATH, every process that imports torch or NVML's binding gets their stand-ins."""

import importlib
import importlib.machinery
import os
import sys

STAND_INS = {"torch": ("SIM_DEVICES", "sim_device"), "pynvml": ("SIM_NVML", "sim_nvml")}


class AfterImport:
    def find_spec(self, name, path, target=None):
        variable, stand_in = STAND_INS.get(name, ("", ""))
        if variable not in os.environ or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            importlib.import_module(stand_in).install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, AfterImport())
