# shellcheck shell=sh
# Writes ./image from Debian's packages. Runs as root, real or mapped, in its own namespaces.
# Arguments: vm|container [SUITE PACKAGES [SOURCE...]]; with the first alone, it only checks.
exec >&2
kind=$1
umask 022

tools=mmdebstrap
[ "$kind" = container ] || tools="$tools mke2fs sfdisk qemu-img"
for tool in $tools; do
    command -v "$tool" >/dev/null || { echo "$tool is missing on the server; install it"; exit 1; }
done
[ $# -gt 1 ] || exit 0
suite=$2 packages=$3
shift 3

clean() { rm -rf --one-file-system root disk.raw core.img; }
trap clean EXIT
clean

# Read while the kernel is installed: a small initrd boots much faster.
mkdir -p root/etc/initramfs-tools/conf.d root/usr/share/initramfs-tools/modules.d
echo MODULES=list >root/etc/initramfs-tools/conf.d/benchyard
printf '%s\n' virtio_pci virtio_blk virtio_console virtio_rng ext4 >root/usr/share/initramfs-tools/modules.d/benchyard

mmdebstrap --mode=root --variant=minbase --skip=check/empty --include="$packages" \
    --aptopt='Acquire::Languages "none"' -- "$suite" root "$@"

echo 'I: configuring the system...'
units=root/etc/systemd/system
echo bench >root/etc/hostname
printf '127.0.0.1 localhost\n::1 localhost\n' >root/etc/hosts
rm -f root/etc/resolv.conf
echo 'nameserver 10.0.2.3' >root/etc/resolv.conf
# A clone's clock jumps forward, which would set off every timer just as its lease begins.
for unit in apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
    e2scrub_reap.service fstrim.timer man-db.timer getty-static.service getty@tty1.service; do
    ln -sf /dev/null "$units/$unit"
done

if [ "$kind" = container ]; then
    echo 'I: packing the files...'
    tar --create --file=image --directory=root --numeric-owner --xattrs --exclude='./dev/*' .
    exit
fi

echo '/dev/vda1 / ext4 defaults,noatime 0 0' >root/etc/fstab
cat >root/etc/systemd/network/80-benchyard.network <<'END'
[Match]
Name=eth0
[Network]
Address=10.0.2.15/24
Gateway=10.0.2.2
DNS=10.0.2.3
LinkLocalAddressing=no
IPv6AcceptRA=no
END
cat >"$units/benchyard-first-boot.service" <<'END'
[Unit]
Description=Fill the disk and start the Benchyard agent
ConditionPathExists=!/etc/systemd/system/benchyard-agent.service
[Service]
Type=oneshot
StandardOutput=journal+console
ExecStart=sh -ec 'echo ,+ | sfdisk --quiet --no-reread --no-tell-kernel -N 1 /dev/vda; partx --update /dev/vda; resize2fs /dev/vda1'
ExecStart=sh -ec 'mkdir -p /run/benchyard-seed; mount -t vfat -o ro /dev/vdb /run/benchyard-seed; sh /run/benchyard-seed/start'
[Install]
WantedBy=multi-user.target
END
chroot root systemctl --quiet enable benchyard-first-boot systemd-networkd

echo 'I: making the disk...'
# GRUB boots what /vmlinuz links to, so a kernel that a test installs is the next one to run.
cat >root/boot/benchyard.cfg <<'END'
set root=(hd0,msdos1)
linux /vmlinuz root=/dev/vda1 rw console=ttyS0 net.ifnames=0 quiet
initrd /initrd.img
boot
END
chroot root grub-mkimage --format=i386-pc --prefix='(hd0,msdos1)/boot/grub' --config=/boot/benchyard.cfg \
    biosdisk part_msdos ext2 linux boot >core.img
mebibytes=$(($(du -smx root | cut -f1) * 3 / 2 + 512))
truncate --size="$((mebibytes + 1))M" disk.raw
echo '2048,,83,*' | sfdisk --quiet disk.raw
mke2fs -q -t ext4 -b 4096 -E offset=1048576,lazy_itable_init=0 -d root disk.raw "${mebibytes}M"
dd status=none conv=notrunc of=disk.raw if=root/usr/lib/grub/i386-pc/boot.img bs=440 count=1
dd status=none conv=notrunc of=disk.raw if=core.img bs=512 seek=1
qemu-img convert -f raw -O qcow2 disk.raw image
