# Describes a host in one line, with tabs between: CPU, cores, memory in KiB, kernel, system, GPUs, and each NIC.
first() { sed -n "s/$1//p" "$2" 2>/dev/null | head -n 1 | tr -d '"\t'; }
cpu=$(first '^model name[[:space:]]*: ' /proc/cpuinfo)
line="machine	${cpu:-$(uname -m)}	$(nproc)	$(first '^MemTotal: *' /proc/meminfo | tr -d ' kB')	$(uname -r)"
line="$line	$(first '^PRETTY_NAME=' /etc/os-release)	$(ls /dev/nvidia[0-9]* 2>/dev/null | wc -l)"
for nic in "$@"; do
    at=/sys/class/net/$nic
    driver=$(readlink "$at/device/driver") && speed=$(cat "$at/speed" 2>/dev/null) && [ "$speed" -gt 0 ] || speed=
    driver=${driver##*/}
    line="$line	$nic, ${driver:-virtual}${speed:+, $speed Mb/s}"
done
printf '%s\n' "$line"
