//! Everyday host tools on `root/`.

use super::support::on_host;
use crate::harness::tiny;

/// Makes `src`, with one of everything, and `describe`, which prints all that a copy must keep.
const SAMPLE: &str = r#"
    mkdir -p src/deep/er src/empty 'src/a space'
    echo text >src/plain; : >src/nothing; seq 40000 >src/deep/er/long
    echo odd >src/$'\xff\xfe name\n'; echo long >"src/$(printf 'n%.0s' {1..255})"
    printf '#!/bin/sh\necho ran\n' >src/script
    chmod 751 src/script; chmod 400 src/nothing; chmod 1777 src/empty
    ln src/plain src/deep/twin; ln -s ../plain src/deep/link; ln -s absent src/dangling; mkfifo src/fifo
    find src -exec touch -hd '2001-02-03 04:05:06.123456789' {} +
    describe() (
        cd "$1"
        find . -type d -printf '%p %m %T@\n' -o -printf '%p %y %m %n %s %T@ %U %l\n' | sort
        find . -type f -exec md5sum {} + | sort
    )
    same() { describe "$1" >one; describe "$2" >other; diff -a one other; }
"#;

#[test]
fn cp_tar_and_rsync_keep_everything_both_ways() {
    let sandbox = tiny().fork();
    let script = r#"
        cp -a src "$S/root/cp"
        cp -a "$S/root/cp" back
        same src back

        mkdir "$S/root/tar" untarred
        tar -C src --format=posix -c . | tar -C "$S/root/tar" -xp
        tar -C "$S/root/tar" --format=posix -c . | tar -C untarred -xp
        same src untarred

        rsync -aH src/ "$S/root/rsync"
        echo more >>src/deep/er/long; rm src/dangling; touch -d 2002-01-01 src
        rsync -aH --delete src/ "$S/root/rsync"
        same src "$S/root/rsync"
        rsync -aHi src/ "$S/root/rsync"

        "$S/run" -ec 'cd /cp; ./script; cat deep/link; stat -c "%a %h %Y" script plain'
        rm -r "$S/root/cp" "$S/root/tar"
        "$S/run" -c 'test ! -e /cp && test ! -e /tar'"#;
    let printed = on_host(&sandbox, &format!("export TZ=UTC; umask 022{SAMPLE}{script}"));
    assert_eq!(printed, "ran\ntext\n751 1 981173106\n644 2 981173106\n");
}

#[test]
fn git_sed_and_an_editor_work_on_a_repository() {
    let sandbox = tiny().fork();
    let script = r#"
        git config --global user.name test; git config --global user.email test@example.invalid
        git init -q origin; mkdir origin/dir
        echo one >origin/a; echo two >origin/dir/b; echo three >origin/c; ln -s dir/b origin/link
        chmod +x origin/a; git -C origin add .; git -C origin commit -qm first
        git clone -q --template= origin "$S/root/repo"
        cd "$S/root/repo"
        git status --porcelain

        sed -i s/one/ONE/ a
        # An editor's save: keep the old file as a backup, write a new one, sync it, drop the backup.
        mv c c~; echo THREE >c; sync c; rm c~
        "$S/run" --cd /repo -c 'cat a c; test -x a && echo TWO >link; touch new'
        git status --porcelain
        git add .; git commit -qm second; git gc -q; git fsck
        git status --porcelain
        git show HEAD:dir/b"#;
    assert_eq!(on_host(&sandbox, script), "ONE\nTHREE\n M a\n M c\n M dir/b\n?? new\nTWO\n");
}
