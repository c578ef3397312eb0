#!/usr/bin/env bash
# Installs what this checkout lacks, saying so first, and writes build/env.sh.
#
#   tools/setup.sh user        enough to build and run
#   tools/setup.sh developer   also the test, lint and packaging tools
#
# LLVM 22 comes from LLVM_DIR, else apt, else conda-forge. ROCKE_SETUP=conda rules out apt, and
# PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

level=${1:?usage: tools/setup.sh user|developer}
# Outside the checkout, so that clones and worktrees share it.
conda_prefix=${XDG_CACHE_HOME:-$HOME/.cache}/rocke-build/conda
python=${PYTHON:-python3}
PATH=$PATH:$conda_prefix/bin

say() { echo "rocke setup: $*" >&2; }
die() { say "$*" && exit 1; }
has() { command -v "$1" >/dev/null; }

# ---- What the system must provide -----------------------------------------------------------------

is_llvm() { [[ $("$1/bin/llvm-config" --version 2>/dev/null) == 22.* ]]; }

find_llvm() {
  if [[ -n ${LLVM_DIR:-} ]]; then
    llvm=${LLVM_DIR%/lib*/cmake/llvm*}
    is_llvm "$llvm" || die "LLVM_DIR is $LLVM_DIR, which does not hold LLVM 22. Correct or unset it."
  elif is_llvm "$conda_prefix" || [[ ${ROCKE_SETUP:-} == conda ]]; then
    llvm=$conda_prefix
  else
    llvm=/usr/lib/llvm-22
  fi
}

has_header() {
  [[ -e $conda_prefix/include/$1 ]] ||
    "${CXX:-c++}" -E -x c++ - <<<"#if !__has_include(<$1>)"$'\n#error\n#endif' &>/dev/null
}

has_python() {
  "$python" -c 'import ensurepip, os, sys, sysconfig
sys.exit(sys.version_info < (3, 10) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))
' 2>/dev/null
}

has_llvm_file() { compgen -G "$llvm/$1" >/dev/null; }
has_llvm_tool() { [[ -x $llvm/bin/$1 || -x $conda_prefix/bin/$1 || -x /usr/lib/llvm-22/bin/$1 ]]; }

# need <apt packages> <conda-forge packages> <the command that shows it is there>...
need() {
  "${@:3}" && return
  read -ra words <<<"$1" && apt_packages+=("${words[@]}")
  read -ra words <<<"$2" && conda_packages+=("${words[@]}")
}

find_missing() {
  apt_packages=() conda_packages=()
  find_llvm
  need g++ gxx has "${CXX:-c++}"
  need "python3-dev python3-venv" python=3.12 has_python
  need cmake cmake has cmake
  need ninja-build ninja has ninja
  need ccache ccache has ccache
  need libfmt-dev fmt has_header fmt/core.h
  need nlohmann-json3-dev nlohmann_json has_header nlohmann/json.hpp
  need zlib1g-dev zlib has_header zlib.h
  need libzstd-dev zstd-static has_header zstd.h
  if [[ -z ${LLVM_DIR:-} ]]; then
    need llvm-22-dev "llvmdev=22 zstd-static zlib" has_llvm_file 'lib/libLLVMCore.a'
    need "liblld-22-dev lld-22" lld=22 has_llvm_file 'lib/liblldELF.a'
  fi
  [[ $level == developer ]] || return 0
  need libgtest-dev gtest has_header gtest/gtest.h
  need clang-22 clangxx=22 has_llvm_tool clang++
  need clang-format-22 clang-format=22 has_llvm_tool clang-format
  need clang-tidy-22 clang-tools=22 has_llvm_tool clang-tidy
  [[ -n ${LLVM_DIR:-} ]] ||
    need libclang-rt-22-dev compiler-rt=22 has_llvm_file 'lib/clang/22/lib/*/libclang_rt.fuzzer*'
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

may_use_apt() {
  [[ ${ROCKE_SETUP:-} != conda && $llvm != "$conda_prefix" ]] && has apt-get || return 1
  ((EUID == 0)) || { has sudo && { sudo -n true 2>/dev/null || [[ -t 0 ]]; }; }
}

install_with_apt() {
  say "installing with apt: ${apt_packages[*]}"
  as_root apt-get update -qq || say "apt could not refresh every list; going on with what it has"
  local package offered=()
  for package in "${apt_packages[@]}"; do
    if apt-cache show "$package" &>/dev/null; then offered+=("$package"); fi
  done
  ((${#offered[@]} == 0)) ||
    as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${offered[@]}" >/dev/null
}

install_with_conda() {
  say "installing from conda-forge into $conda_prefix: ${conda_packages[*]}"
  mkdir -p "$(dirname "$conda_prefix")"
  local tool verb=create
  [[ -d $conda_prefix/conda-meta ]] && verb=install
  for tool in micromamba mamba conda; do
    has $tool || continue
    $tool $verb -y -q -p "$conda_prefix" --override-channels -c conda-forge "${conda_packages[@]}"
    return
  done
  has_python || die "without root or conda, this needs Python 3.10 or later with venv and headers."
  make_venv
  say "there is no conda here, so installing its library py-rattler into .venv"
  .venv/bin/python -m pip install -q py-rattler
  .venv/bin/python tools/conda_install.py "$conda_prefix" "${conda_packages[@]}"
}

install_system_packages() {
  find_missing
  if ((${#apt_packages[@]})) && may_use_apt; then
    install_with_apt || say "apt failed"
    find_missing
  fi
  if ((${#conda_packages[@]})); then
    install_with_conda
    has_python || python=$conda_prefix/bin/python
    find_missing
  fi
  ((${#apt_packages[@]} == 0)) || die "still missing: ${apt_packages[*]}. See docs/install.md."
}

# ---- Python ---------------------------------------------------------------------------------------

package_folder() {
  "$1" -c "import importlib.util as u; print(u.find_spec('$2').submodule_search_locations[0])" \
    2>/dev/null
}

make_venv() {
  [[ -x .venv/bin/python ]] && return
  say "making .venv with $("$python" --version)"
  "$python" -m venv .venv
  .venv/bin/python -m pip install -q 'pip>=23.1'
  # A PyTorch built for the user's GPU is shared, and never installed again.
  local torch site
  torch=$(package_folder "$python" torch) || return 0
  say "sharing the PyTorch in $torch"
  site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  dirname "$torch" >"$site/installed_torch.pth"
}

install_python_packages() {
  make_venv
  local stamp=.venv/rocke-$level.stamp wanted extra="" build_needs
  wanted="$PWD $(cksum <pyproject.toml)"
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  mapfile -t build_needs < <(grep -m1 '^requires = ' pyproject.toml | grep -o '"[^"]*"' | tr -d '"')
  if [[ $level == developer ]]; then
    # PyTorch pins its own Triton, under several names.
    if package_folder .venv/bin/python triton >/dev/null; then extra="[dev]"; else extra="[dev,triton]"; fi
  fi
  say "installing into .venv: ${build_needs[*]}, and rocke$extra (editable) with its dependencies"
  .venv/bin/python -m pip install -q "${build_needs[@]}"
  # pip only links the sources; make builds the native part, incrementally.
  .venv/bin/python -m pip install -q --no-build-isolation -C wheel.cmake=false \
    -C editable.mode=inplace -e ".$extra"
  if [[ $level == developer ]] && package_folder .venv/bin/python torch >/dev/null; then
    say "installing into .venv, for the tests that use PyTorch: mmasim transformers"
    .venv/bin/python -m pip install -q --no-deps mmasim
    .venv/bin/python -m pip install -q transformers
  fi
  echo "$wanted" | tee .venv/rocke-user.stamp >"$stamp"
}

write_environment() {
  mkdir -p build
  {
    printf 'export LLVM_DIR=%q\n' "$llvm"
    printf 'export PATH=%q:"$PATH":%q\n' "$PWD/.venv/bin:$llvm/bin" "$conda_prefix/bin"
    [[ -z ${LLVM_DIR:-} ]] || echo 'PATH=$PATH:/usr/lib/llvm-22/bin'
    [[ ! -d $conda_prefix ]] || printf 'export CMAKE_PREFIX_PATH=%q\n' "$conda_prefix"
    echo 'unset BASH_ENV'
  } >build/env.sh
}

export PIP_DISABLE_PIP_VERSION_CHECK=1
install_system_packages
install_python_packages
write_environment
