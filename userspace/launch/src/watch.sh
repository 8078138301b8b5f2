# Stops a rank when the launcher closes standard input, dies or falls silent.
group=$1 tag=$2 lost_after=$3 tenths=$(($4 * 10))

while [ -n "$(timeout "$lost_after" dd bs=512 count=1)" ]; do :; done

# Descendants that left the rank's process group still have its tag.
strays() { grep -lsF "BRAID_LAUNCH_TAG=$tag" /proc/[0-9]*/environ | cut -d/ -f3; }
have_patience() { [ $((tenths -= 1)) -ge 0 ] && sleep 0.1; }
is_running() { grep -qs '^State:.[^ZX]' "/proc/$1/status"; }

# A process loses its environment before it has ended, so they are listed while they still have it.
known=$(strays)
kill -TERM "-$group"
while kill -0 "-$group"; do have_patience || { kill -KILL "-$group"; break; }; done
for stray in $(strays); do kill -TERM "$stray"; done
while [ -n "$(strays)" ]; do have_patience || { kill -KILL $(strays); break; }; done

# Even a killed process must wait for a core, and then free its memory. The launcher allows 5 s for this.
tenths=40
for process in $known $(strays); do
    while is_running "$process" && have_patience; do :; done
done
