#!/usr/bin/env bash
# Makes an environment in which vLLM's engine runs on the emulator. It sees the packages of the
# `python` on PATH, and adds vLLM's Python with none of its GPU libraries.
#
#   tests/vllm/setup.sh FOLDER
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=$(realpath -m "${1:?usage: tests/vllm/setup.sh FOLDER}")
export PIP_DISABLE_PIP_VERSION_CHECK=1

say() { echo "rocke setup: $*" >&2; }
install() { "$folder/bin/python" -m pip install -q --no-compile "$@"; }

wanted="$(command -v python) $(cksum <"$0")"
[[ -f $folder/stamp && $(<"$folder/stamp") == "$wanted" ]] && exit

say "making $folder"
python -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vLLM needs Python 3.11 or later.")'
python -m venv --without-pip "$folder"
site=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
  >"$site/outer.pth"

# PyPI's PyTorch would bring gigabytes of CUDA.
if ! "$folder/bin/python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
  say "installing PyTorch for the CPU from conda-forge"
  release=$(python -c 'import sysconfig; print(sysconfig.get_python_version())')
  install py-rattler
  "$folder/bin/python" "$here/../../tools/conda_install.py" "$folder/torch" \
    "python=$release" 'pytorch-cpu>=2.13' 'libblas[build=*openblas]'
  echo "$folder/torch/lib/python$release/site-packages" >"$site/torch.pth"
fi

say "installing what vLLM's engine imports"
install 'transformers>=5.18,<5.28' aiohttp blake3 cachetools cbor2 cloudpickle einops 'fastapi<0.137' \
  ijson jsonschema lark 'llguidance<1.8' loguru meteorjson mistral_common msgspec openai oss-harmony \
  partial-json-parser pillow prometheus_client protobuf psutil py-cpuinfo pybase64 python-json-logger \
  apache-tvm-ffi pyzmq requests sentencepiece setproctitle tiktoken uvloop
install --no-deps compressed-tensors==0.20.1 xgrammar==0.2.9

say "unpacking the Python of vLLM's wheel"
"$folder/bin/python" -m pip download -q --no-deps --only-binary :all: -d "$folder/wheel" vllm==0.36.0
python - "$folder"/wheel/vllm-*.whl "$site" <<'END'
import sys, zipfile
with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if name.endswith((".py", ".json"))])
END
rm -r "$folder/wheel"

# Packages are found by these files. This vLLM has no requirements, and one more platform.
describe() {
  mkdir -p "$site/$1-$2.dist-info"
  printf 'Metadata-Version: 2.1\nName: %s\nVersion: %s\n' "$1" "$2" >"$site/$1-$2.dist-info/METADATA"
}
describe vllm 0.36.0
describe emulated_platform 0
printf '[vllm.platform_plugins]\nemulated = emulated_platform:name\n' \
  >"$site/emulated_platform-0.dist-info/entry_points.txt"
echo "$here/rig" >"$site/rig.pth"

echo "$wanted" >"$folder/stamp"
