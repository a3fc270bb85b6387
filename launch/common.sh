# What the launch scripts share. From `-np RANKS PROGRAM [ARGUMENT...]` it sets `ranks`, `command`
# and `python`: the program if that is a Python, else PYTHON, else python3.

if [[ $# -lt 3 || ! $1 =~ ^-np?$ || ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 -np RANKS PROGRAM [ARGUMENT...]" >&2
    exit 2
fi
ranks=$2

# Open MPI puts its own folder first on PATH, where it would find the system's Python, not ours.
command=("$(command -v "$3" || echo "$3")" "${@:4}")

python=${PYTHON:-python3}
if [[ ${3##*/} == python* ]]; then
    python=$3
fi

default() {
    [[ -n ${!1:-} ]] || export "$1=$2"
}

share_cores() {
    local cores
    cores=$(nproc)
    default OMP_NUM_THREADS $((cores > $1 ? cores / $1 : 1))
}
