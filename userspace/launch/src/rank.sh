# One rank's side of `braid launch`, in POSIX shell. script.rs sets the braid_* variables, and the command as "$@".

braid_tell() { printf '%s %s\n' "$braid_mark" "$*"; }
# On both streams, so that the launcher knows when it has all of each.
braid_end() { braid_tell exit "$1"; braid_tell exit "$1" >&2; exit "$1"; }
braid_refuse() { printf '%s\n' "$2" >&2; braid_end "$1"; }

for braid_tool in setsid timeout dd grep; do
    command -v $braid_tool >/dev/null ||
        braid_refuse 127 "$braid_tool is missing; install coreutils, grep and util-linux"
done
cd -- "$braid_directory" 2>/dev/null || [ -z "$braid_directory_is_required" ] ||
    braid_refuse 1 "cannot enter $braid_directory; make it, or change --chdir"

PATH=$PATH:$braid_own_directory
if [ -n "$braid_digest" ]; then
    braid_cache=${XDG_CACHE_HOME:-$HOME/.cache}/braid/$braid_digest
    PATH=$braid_cache:$PATH
    if [ "$LOCAL_RANK" = 0 ] && [ ! -x "$braid_cache/braid" ]; then
        # Hosts may share a home directory, so the copy takes its name only when it is whole.
        braid_part=$braid_cache/$braid_tag
        mkdir -p "$braid_cache" && braid_tell copy && head -c "$braid_bytes" >"$braid_part" &&
            [ "$(wc -c <"$braid_part")" -eq "$braid_bytes" ] && chmod +x "$braid_part" &&
            mv -f "$braid_part" "$braid_cache/braid" ||
            { rm -f "$braid_part"; braid_refuse 1 "cannot copy braid to $braid_cache; make room there"; }
    fi
fi
if [ "$LOCAL_RANK" = 0 ] && ! command -v "$1" >/dev/null; then
    [ "$1" = braid ] && braid_refuse 127 "braid is not installed; add --copy"
    braid_refuse 127 "$1: command not found; give its whole path, or pass -x PATH"
fi

# Takes the first two ports that nothing listens on and no other launch has taken, from PyTorch's customary 29500 up to
# those that the kernel hands out itself. The rank binds them later, if at all, so a lock stands for them until it ends.
# The locks are in /tmp itself, which all users' launches share, and stay there, since removing one would race.
braid_reserve_port() {
    command -v flock >/dev/null || braid_refuse 127 "flock is missing; install util-linux, or give --master :PORT"
    braid_port=29499
    while [ $((braid_port += 2)) -lt 32768 ]; do
        braid_lock=/tmp/braid-port-$braid_port
        mkdir -m 755 $braid_lock 2>/dev/null || [ -e $braid_lock ] || [ -h $braid_lock ] ||
            braid_refuse 1 "cannot make $braid_lock to reserve a port; give --master :PORT"
        braid_listener=$(printf ':(%04X|%04X) [0-9A-F]+:0000 0A ' $((braid_port - 1)) $braid_port)
        { command exec 5<$braid_lock/.; } 2>/dev/null && flock -n 5 &&
            ! grep -qsE "$braid_listener" /proc/net/tcp /proc/net/tcp6 && return
    done
    braid_refuse 1 "no port from 29500 to 32767 is free; give --master :PORT"
}
if [ -n "$braid_reserves_port" ]; then
    braid_reserve_port
    braid_tell port $braid_port
fi

braid_tell ready "$braid_connection"
read -r MASTER_ADDR MASTER_PORT BRAID_MASTER || exit
export MASTER_ADDR MASTER_PORT BRAID_MASTER

exec 3<&0 4>&2
# The rank leads a session of its own. It runs in the foreground, since a background job would ignore SIGINT.
# The watcher keeps standard output, so the connection lasts until nothing of the rank is left.
(
    exec 2>/dev/null </dev/null
    setsid sh -c '
        (setsid sh -c "$1" braid-watch $$ "$2" "$3" "$4" <&3 3<&- 4>&- &)
        export BRAID_LAUNCH_TAG="$2"
        shift 4
        exec "$@" 2>&4 3<&- 4>&- 5<&-
    ' braid-rank "$braid_watch" "$braid_tag" "$braid_lost_after" "$braid_grace" "$@"
    exit $?
)
braid_end $?
