"""Hands torch to fake_cuda as soon as it is imported, in any process that has this folder on its path."""

import importlib.machinery
import sys


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                importlib.import_module("fake_cuda").install()

            spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, TorchFinder)
