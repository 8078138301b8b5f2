#!/busybox sh
# The guest's first process. The kernel's command line gives it $limit, in seconds. If it ends, the guest does.
set -e
/busybox mkdir -p /bin /proc /machine /changes /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run
for packed in /modules/*.xz; do
    [ ! -e "$packed" ] || unxz "$packed"
done
for module in /modules/*.ko; do
    # A module for a processor feature that is not emulated refuses to load, and its generic twin takes over.
    insmod "$module" || true
done

# The machine's files, read-only, under a layer in memory that takes the guest's writes.
share="trans=virtio,version=9p2000.L,msize=512000"
mount -t 9p -o "$share,ro,cache=loose" machine /machine
mount -t tmpfs tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/machine,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/shm
mount -t tmpfs tmpfs /new/dev/shm
mount -t tmpfs tmpfs /new/run
mkdir /new/run/jobs
mount -t 9p -o "$share" jobs /new/run/jobs
ip link set lo up

# A real change of root, since `ip netns` and user namespaces refuse to work in a chroot.
exec switch_root /new /bin/sh /run/jobs/serve.sh
