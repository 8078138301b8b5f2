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
        exec "$@" 2>&4 3<&- 4>&-
    ' braid-rank "$braid_watch" "$braid_tag" "$braid_lost_after" "$braid_grace" "$@"
    exit $?
)
braid_end $?
