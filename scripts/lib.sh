# shellcheck shell=bash
# Shared by the scripts beside it.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

debian_codename() {
    sed -n 's/^VERSION_CODENAME=//p' /etc/os-release
}

# The address from which apt takes the Debian suite $1, or nothing. It needs apt's lists.
debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --format '$(REPO_URI)' "Codename: $1" 'Component: main' | sed -n 1p
}
