# packaging/pack lays the files out, and defines the macros that begin with keel_.

# The binaries are stripped already, and may be for another processor.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost

Name: keel
Version: %{keel_version}
Release: 1
Summary: %{keel_summary}
License: %{keel_licence}
# It is loaded at run time, so rpmbuild does not see it.
Requires: libibverbs.so.1()(64bit)

%description
%{keel_description}

%install
cp -a "%{keel_tree}/." "%{buildroot}"

%post -p /sbin/ldconfig

%postun -p /sbin/ldconfig

%files
/usr/bin/keel
/usr/include/keel.h
/usr/lib/systemd/system/keel-metrics.service
/usr/lib64/*
/usr/libexec/keel
/usr/share/bash-completion/completions/keel
/usr/share/fish/vendor_completions.d/keel.fish
/usr/share/keel
/usr/share/zsh/site-functions/_keel
%doc /usr/share/doc/keel
%doc /usr/share/man/man1/keel.1.gz
