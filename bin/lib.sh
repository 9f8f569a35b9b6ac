# Shared by bin/start, bin/test and .ci/run. Source it; it leaves the working directory alone.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv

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
  say "Rollyard needs system packages that this script cannot install. On Debian or Ubuntu, run:"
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
  "$python" -c 'import ensurepip' 2>/dev/null || install_packages "$(basename "$python")-venv"
  "$python" -m venv "$VENV"
}

# Builds .venv from the given requirements file, and again whenever the pins change. Further arguments go to pip.
ensure_venv() {
  local stamp=$VENV/.installed-$1 pins
  pins=$(cat "$ROOT"/requirements*.txt "$ROOT/pyproject.toml" <(echo "$ROOT") | cksum)
  # The tests' requirements include all the others.
  if grep -qsxF "$pins" "$stamp" "$VENV/.installed-requirements-dev.txt"; then return; fi
  make_venv
  say "Installing Python packages into .venv. The first time takes a few minutes…"
  "$VENV/bin/python" -m pip install --quiet --requirement "$ROOT/$1" --editable "$ROOT" "${@:2}" >&2
  printf '%s\n' "$pins" >"$stamp"
}

# Exports a MUJOCO_GL that draws, installing Mesa if none does.
ensure_renderer() {
  local backend
  if ! backend=$("$VENV/bin/python" -m simulators.gl 2>/dev/null); then
    if [ -z "${MUJOCO_GL:-}" ]; then install_packages libegl1 libgl1 libgl1-mesa-dri libosmesa6; fi
    backend=$("$VENV/bin/python" -m simulators.gl)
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
