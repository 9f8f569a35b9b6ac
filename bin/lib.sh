# Shared by bin/start, bin/install, bin/test and .ci/run. Source it; it leaves the working directory alone.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
CUDA_DRIVER=580 # the oldest that runs CUDA 13
RENDERING_PACKAGES=(libegl1 libgl1 libgl1-mesa-dri libosmesa6)
# The simulators' pins hold OpenCV, which loads GLib and libGL, and evdev, which pip has to compile.
SIMULATOR_PACKAGES=(gcc libc6-dev libgl1 libglib2.0-0)

say() { printf '%s\n' "$*" >&2; }

# Installs Debian packages if that needs no password. Otherwise prints the line that would, and fails.
install_packages() {
  local as_root=()
  if [ "$(id -u)" != 0 ]; then as_root=(sudo -n); fi
  if command -v apt-get >/dev/null && ${as_root[@]+"${as_root[@]}"} true 2>/dev/null; then
    say "Installing $*…"
    ${as_root[@]+"${as_root[@]}"} sh -c \
      'apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"' \
      sh "$@" >/dev/null && return
  fi
  say "This script cannot install system packages. On Debian or Ubuntu, run this, or ask an administrator to:"
  say "  sudo apt-get install -y $*"
  return 1
}

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3.11 python3.12 python3.13 python3}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      printf '%s\n' "$candidate"
      return
    fi
  done
  say "Rollyard needs Python 3.11 or later. Install it, or name it in PYTHON."
  return 1
}

make_venv() {
  local python
  if [ -x "$VENV/bin/pip" ]; then return; fi
  python=$(find_python)
  if ! "$python" -c 'import ensurepip' 2>/dev/null && ! install_packages "$(basename "$python")-venv"; then
    say "Or name another Python in PYTHON, such as one from conda or from your cluster's modules."
    return 1
  fi
  "$python" -m venv "$VENV"
}

# Builds .venv from the given requirements file, and again whenever the pins change. Further arguments go to pip.
ensure_venv() {
  local stamp=$VENV/.installed-$1 pins
  pins=$(cat "$ROOT"/requirements*.txt "$ROOT/pyproject.toml" <(echo "$ROOT") | cksum)
  if grep -qsxF "$pins" "$stamp"; then return; fi
  # The other files include this one.
  if [ "$1" = requirements.txt ] && grep -qsxF "$pins" "$VENV"/.installed-*; then return; fi
  make_venv
  say "Installing Python packages into .venv. The first time takes a few minutes…"
  "$VENV/bin/python" -m pip install --quiet --requirement "$ROOT/$1" --editable "$ROOT" "${@:2}" >&2
  printf '%s\n' "$pins" >"$stamp"
}

# Prints the major version of NVIDIA's driver. Fails where there is no GPU, or CUDA_VISIBLE_DEVICES hides them all.
nvidia_driver() {
  local versions
  [ -n "${CUDA_VISIBLE_DEVICES-all}" ] && command -v nvidia-smi >/dev/null || return 1
  if ! versions=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1) || [[ $versions != [0-9]*.* ]]; then
    say "nvidia-smi lists no GPU. It says: $versions"
    return 1
  fi
  printf '%s\n' "${versions%%.*}"
}

ensure_cuda_builds() {
  local packages installed=$VENV/lib/python*/site-packages
  make_venv
  if compgen -G "$installed/nvidia_*_cu12-*" >/dev/null || compgen -G "$installed/jax_cuda12_*" >/dev/null; then
    # Both versions' wheels own the same files, so removing one breaks the other.
    say "Removing the CUDA libraries from .venv, because some are for CUDA 12…"
    packages=$("$VENV/bin/python" -m pip list --format freeze | grep -oiE '^(nvidia|jax.cuda)[^=]*')
    rm -f "$VENV/.installed-requirements-cuda.txt"
    "$VENV/bin/python" -m pip uninstall --quiet --yes $packages >&2
  fi
  ensure_venv requirements-cuda.txt
}

# With the CUDA builds if this host can run them, or if .venv has them already, since other hosts may share it.
ensure_rollyard() {
  local driver
  if driver=$(nvidia_driver) && [ "$driver" -lt "$CUDA_DRIVER" ]; then
    say "NVIDIA's driver here is version $driver, but Rollyard's models use CUDA 13, which needs $CUDA_DRIVER or later."
    say "Until it is updated, they fail on this host's GPUs. To run them on the CPU, set CUDA_VISIBLE_DEVICES=\"\"."
    driver=
  fi
  if [ -n "$driver" ] || [ -e "$VENV/.installed-requirements-cuda.txt" ]; then
    ensure_cuda_builds
  else
    ensure_venv requirements.txt
  fi
}

# Only the simulators that `rollyard install` adds need these, so everything else goes on without them.
ensure_simulator_packages() {
  local lacking=() python=$VENV/bin/python
  [ "$(uname)" = Linux ] || return 0
  if ! "$python" -c 'from ctypes import CDLL; CDLL("libglib-2.0.so.0"), CDLL("libGL.so.1")' 2>/dev/null ||
    ! "${CC:-gcc}" -E -include stdio.h -include linux/input.h - </dev/null &>/dev/null; then
    lacking+=("${SIMULATOR_PACKAGES[@]}")
  fi
  if [ ! -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]; then
    lacking+=("python$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')-dev")
  fi
  if [ ${#lacking[@]} != 0 ] && ! install_packages "${lacking[@]}"; then
    say "Only LIBERO, KinDER, robosuite and MolmoSpaces need them. Going on without."
  fi
}

# Exports a MUJOCO_GL that draws, installing Mesa if none does.
ensure_renderer() {
  local backend
  if ! backend=$("$VENV/bin/python" -m simulators.gl 2>/dev/null); then
    if [ -z "${MUJOCO_GL:-}" ] && ! install_packages "${RENDERING_PACKAGES[@]}"; then
      say "MuJoCo cannot render without them. Or, without root, render in software with conda-forge's Mesa:"
      say "  conda create -y -p ~/mesa -c conda-forge mesalib libegl libgl libopengl libglib"
      say "  export LD_LIBRARY_PATH=~/mesa/lib __EGL_VENDOR_LIBRARY_DIRS=~/mesa/share/glvnd/egl_vendor.d"
      return 1
    fi
    backend=$("$VENV/bin/python" -m simulators.gl) || return
  fi
  export MUJOCO_GL=$backend
}

postgresql_programs() {
  local server
  server=$(compgen -G '/usr/lib/postgresql/*/bin/postgres' | sort -V | tail -n 1) || server=$(command -v postgres) || return
  dirname "$server"
}

# Runs a command with ROLLYARD_TEST_POSTGRESQL naming a new server. It has no port, only a socket in a private folder.
with_postgresql() (
  programs=$(postgresql_programs) || { install_packages postgresql && programs=$(postgresql_programs); }
  folder=$(mktemp -d)
  as_owner=(env --chdir="$folder")
  if [ "$(id -u)" = 0 ]; then # which PostgreSQL refuses to be
    chown nobody "$folder"
    as_owner+=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
  fi
  trap '"${as_owner[@]}" "$programs/pg_ctl" --silent --pgdata data --mode immediate stop; rm -rf "$folder"' EXIT
  "${as_owner[@]}" "$programs/initdb" --pgdata data -U postgres -A trust -E UTF8 --no-locale --no-sync >/dev/null
  "${as_owner[@]}" "$programs/pg_ctl" --silent --pgdata data --log log --options "-F -h '' -k $folder" start
  ROLLYARD_TEST_POSTGRESQL=postgres://postgres@${folder//\//%2F} "$@"
)

# The lab of three hosts needs root and more programs. Without them its tests are skipped, and say why.
ensure_test_programs() {
  local lacking=()
  command -v redis-server >/dev/null || command -v valkey-server >/dev/null || lacking+=(redis-server)
  command -v "${CHROMIUM:-chromium}" >/dev/null || lacking+=(chromium)
  if [ "$(id -u)" = 0 ]; then
    command -v ip >/dev/null && command -v curl >/dev/null || lacking+=(iproute2 curl)
    postgresql_programs >/dev/null || lacking+=(postgresql)
    command -v sbatch >/dev/null || lacking+=(slurmctld slurmd slurm-client munge)
    if ! PATH=$ROLLYARD_LAB_PROGRAMS:$PATH command -v weed >/dev/null && command -v micromamba >/dev/null; then
      micromamba create --yes --quiet --prefix "$VENV/seaweedfs" --channel conda-forge seaweedfs >&2
    fi
  fi
  if [ ${#lacking[@]} != 0 ]; then install_packages "${lacking[@]}"; fi
}

# The tests drive a real Redis, a real browser and OpenPI's own client.
ensure_test_tools() {
  export ROLLYARD_LAB_PROGRAMS=${ROLLYARD_LAB_PROGRAMS:-$VENV/seaweedfs/bin}
  unset PYTHONDONTWRITEBYTECODE # modules are compiled at their first import, since most are never imported
  make_venv
  ensure_test_programs & # pip uses only one core
  local programs=$!
  ensure_venv requirements-dev.txt --no-compile
  wait "$programs"
  ensure_renderer
  # These pin versions that conflict with ours, and the parts that the tests use need only what is already here.
  "$VENV/bin/python" -c 'from importlib.metadata import version; version("openpi-client"), version("positronic")' \
    2>/dev/null || "$VENV/bin/python" -m pip install --quiet --no-deps openpi-client==0.1.2 positronic==0.4.1 >&2
  # Kept off the path, because pyarrow would import it in every process. The one test that needs it adds the folder.
  [ -d "$VENV/pandas/pandas" ] ||
    "$VENV/bin/python" -m pip install --quiet --no-deps --no-compile --target "$VENV/pandas" pandas==3.1.2 >&2
}
