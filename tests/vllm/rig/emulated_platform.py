"""The entry point of the platform in emulated_engine.py, which vLLM must import only later."""


def name():
    return "emulated_engine.EmulatedPlatform"
