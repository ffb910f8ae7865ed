#!/bin/sh
# Makes the certificates that the tests use. Their keys are public: never trust them for anything else.
set -eu
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

cat > "$work/config" <<END
[ca]
default_ca = test
[test]
database = $work/index
new_certs_dir = $work
rand_serial = yes
unique_subject = no
default_md = sha256
default_startdate = 20200101000000Z
default_enddate = 21200101000000Z
policy = names
[names]
commonName = supplied
[authority]
basicConstraints = critical, CA:true
keyUsage = critical, keyCertSign
[worker]
subjectAltName = IP:127.0.0.1, IP:::1, DNS:gradwire.test
extendedKeyUsage = serverAuth, clientAuth
END
touch "$work/index"

request() {
    openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "/CN=$1" -keyout "$2" -out "$work/request"
}
sign() {
    openssl ca -batch -notext -config "$work/config" -keyfile "$work/ca.key" -in "$work/request" "$@"
}

for group in group stranger; do
    mkdir -p "$group"
    request "gradwire test authority: $group" "$work/ca.key"
    sign -selfsign -extensions authority -out "$group/ca.crt"
    request "gradwire test worker" "$group/tls.key"
    sign -cert "$group/ca.crt" -extensions worker -out "$group/tls.crt"
done
