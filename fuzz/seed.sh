#!/usr/bin/env bash
# Puts a target's first inputs in a directory.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
mkdir -p "$2"
cd "$2"

case $1 in
api)
    cp "$checkout/crates/api/samples/config.json" .
    count=0
    sed -n 's/ => .*//p' "$checkout"/crates/vmm/tests/firecracker/*.txt | while read -r method path body; do
        printf '%s %s HTTP/1.1\r\nConnection: keep-alive\r\nExpect: 100-continue\r\nContent-Length: %s\r\n\r\n%s' \
            "$method" "$path" ${#body} "$body" >"request-$((count += 1))"
    done
    ;;
devices)
    for device in 0 1 2 3 4 5; do
        { printf %b "\\0$device" && head -c 255 /dev/urandom; } >"device-$device"
    done
    ;;
executables)
    link() { echo 'void _start(void) {}' | cc -xc - -nostdlib -s -Wl,-z,noseparate-code,-z,norelro "$@"; }
    link -static -no-pie -o kernel
    link -Wl,-rpath,/lib:\$ORIGIN/lib,--no-as-needed -lc -o program
    { head -c 514 /dev/urandom && printf HdrS && head -c 506 /dev/urandom; } >bzImage
    head -c 4096 /etc/ld.so.cache >cache
    echo '#!/usr/bin/env -S A=b sh -e' >script
    ;;
flags)
    printf '%s\n' run --memory=1.5G --timeout=1m30s --pin=2,4-6 --vsock=v,cid=4 --disk=d,ro >machine
    printf '%s\n' run --net=tap0,mac=06:00:ac:10:00:02,mtu=1500,ip=10.0.0.2/24,gateway=10.0.0.1 >network
    printf '%s\n' run --nmi-passthrough=on-demand --pmu-counters=gp=2,fixed=1 --pmu-msrs=counters,globals \
        --pmu-deny=cycles,r20c4,0xc0 --pmu-lbr >pmu
    printf '%s\n' --id=vm-1 --level=Warning --config-file=f --no-api --start-time-us=1 >firecracker
    ;;
trace)
    { printf 'TALLYLBR\1\0\0\0\1\0\0\0\1\0\0\0' && head -c 28 /dev/zero; } >one-branch
    ;;
esac
