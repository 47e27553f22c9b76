"""Each piece of code runs on a real folder and on the overlay, and must see the same."""

import os
import random
from pathlib import Path

import pytest

IMPORTS = "import glob, io, logging, os, shutil, subprocess, tarfile, tempfile\nfrom pathlib import Path\n"

PYTHON = [
    "Path('best.pt').write_text('new')",
    "with open('log.txt', 'a') as f: f.write('more'); seen = f.name",
    "with open('log.txt', 'r+') as f: f.write('x')",
    "with io.FileIO('log.txt', 'w') as f: seen = isinstance(f, io.FileIO)",
    "io.RawIOBase.register(io.FileIO); seen = issubclass(type('Mine', (io.FileIO,), {}), io.FileIO)",
    "open('log.txt', 'x')",
    "open('missing/file', 'w')",
    "open('out', 'w')",
    "open('log.txt/file', 'w')",
    "os.remove('best.pt'); seen = os.path.exists('best.pt'), Path('best.pt').is_file()",
    "os.remove('best.pt'); open('best.pt')",
    "os.remove('out')",
    "os.rmdir('out')",
    "os.rmdir('empty'); os.mkdir('empty')",
    "os.mkdir('out')",
    "os.makedirs('out/a/b/', exist_ok=True); Path('out/a/b/../c').touch()",
    "shutil.rmtree('out'); os.mkdir('out')",
    "shutil.rmtree('out/latest')",
    "shutil.copytree('out', 'copy', symlinks=True); shutil.rmtree('out/step-1')",
    "shutil.copy2('log.txt', 'best.pt'); shutil.move('best.pt', 'out')",
    "os.rename('best.pt', 'previous.pt'); Path('best.pt').write_text('new')",
    "os.rename('out', 'old'); Path('old/step-1/weights.bin').write_text('new'); os.mkdir('out')",
    "os.rename('out/step-1', 'out/step-2')",
    "os.rename('out/step-1', 'empty')",
    "Path('t').write_text('new'); os.replace('t', 'best.pt')",
    "os.unlink('out/latest'); os.symlink('step-1', 'out/latest'); seen = os.readlink('out/latest')",
    "Path('link').symlink_to(Path('log.txt').resolve()); Path('link').write_text('new')",
    "Path('out/latest/new').touch(); Path('store/a.txt').write_text('new')",
    "os.link('log.txt', 'hard'); Path('hard').write_text('new')",
    "os.chmod('log.txt', 0o600); os.utime('best.pt', (1, 1)); seen = os.path.getmtime('best.pt')",
    "with open('log.txt') as f: os.fchmod(f.fileno(), 0o600); seen = os.stat('log.txt').st_mode",
    "os.truncate('log.txt', 2)",
    "Path('out/step-3').mkdir(); seen = sorted(glob.glob('out/step-*')), sorted(Path().rglob('*.bin'))",
    "Path('new').touch(); seen = sorted(os.listdir(b'.')), sorted(e.path for e in os.scandir(b'out'))",
    "os.makedirs('runs/1'); os.chdir('runs/1'); Path('x').touch(); seen = os.getcwd(), os.listdir('..')",
    "os.chdir('out/latest'); Path('../../y').touch(); seen = Path('x').resolve()",
    "d = os.open('out', os.O_RDONLY); os.unlink('latest', dir_fd=d); seen = sorted(os.listdir(d))",
    "with tempfile.NamedTemporaryFile(dir='.') as f: seen = os.path.exists(f.name)",
    "with tempfile.TemporaryDirectory(dir='out') as d: Path(d, 'x').touch()",
    "with tempfile.TemporaryFile(dir='.') as f: f.write(b'x')",
    "d, name = tempfile.mkstemp(); os.write(d, b'new'); shutil.move(name, 'best.pt')",
    "d = tempfile.mkdtemp(); shutil.move('out', d); seen = os.listdir(d + '/out/step-1'); shutil.rmtree(d)",
    "tarfile.open(a := shutil.make_archive('a', 'tar', 'out')).extractall('x'); os.remove(a)",
    "h = logging.FileHandler('log.txt'); h.emit(logging.makeLogRecord({'msg': 'new'})); h.close()",
]
SHELL = [
    "mkdir -p out/step-1/a/b runs/1",
    "mkdir -p {here}/runs/1 && touch '{here}/runs/1/a b'",
    "rm -rf out",
    "rm -rf out/*/ empty/",
    "rm out/step-*/weights.bin {here}/*.pt",
    "cp log.txt best.pt",
    "cp data/a.txt out/latest/weights.bin",
    "cp -r out/step-1/. out/step-2",
    "cp -r out backup && rm -r out",
    "cp log.txt store/a.txt",
    "mv best.pt out/step-1; mv out old",
    "echo new > log.txt; echo more >> best.pt 2>&1",
    "cat log.txt data/a.txt | tee best.pt > /dev/null",
    "cd out && rm -r step-1 && ln -sfn step-3 latest && mkdir step-3",
    "touch log.txt ../sibling; chmod 600 best.pt",
    "tar czf a.tgz out && tar xzf a.tgz -C empty && rm a.tgz",
    "ls out > list.txt",
    "ls -d {here}/out/step-* | head -n 1 | xargs rm -r",
    "for each in out/step-*; do rm $each/weights.bin; done",
    "find out -name '*.bin' -delete",
]
COMMANDS = [
    *(f"seen = os.system({line!r}.format(here=os.getcwd()))" for line in SHELL),
    "subprocess.run(['rm', '-r', Path('out').resolve()], check=True)",
    "subprocess.run(['bash', '-c', 'echo new > step-1/weights.bin'], cwd='out')",
    "os.mkdir('new'); subprocess.run(['touch', 'x'], cwd='new')",
    "Path('new').write_text('text'); seen = subprocess.check_output(['cat', 'new']), os.popen('ls').read()",
    "os.mkdir('new'); os.chdir('new'); os.system('cp ../log.txt .')",
    "os.system('cp -r out backup'); Path('backup/step-1/weights.bin').write_text('new')",
]


def view(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            found[path] = (path.is_symlink() and os.readlink(path), path.is_file() and path.read_bytes())
    return sorted(found.items())


def outcome(steps, folder):
    results = []
    for code in steps:
        os.chdir(folder)
        names = {}
        try:
            exec(IMPORTS + code, names)
            results.append(names.get("seen"))
        except OSError as error:
            # Which of several faults a call reports differs between kernels too.
            results.append(error if len(steps) == 1 else "failed")
    return repr((results, [str(each) for each in results], view(folder.parent))).replace(
        str(folder.parent), ""
    )


@pytest.mark.parametrize("code", PYTHON + COMMANDS)
def test_the_program_sees_what_it_would_on_a_real_disk(code, project, twin, overlay):
    expected = outcome([code], twin)
    with overlay.redirecting():
        assert outcome([code], project) == expected


@pytest.mark.parametrize("seed", range(10))
def test_any_sequence_of_calls(seed, project, twin, overlay):
    choose = random.Random(seed).choice
    paths = [
        "best.pt",
        "log.txt",
        "out",
        "out/step-1",
        "out/latest",
        "out/latest/weights.bin",
        "new",
        "new/x",
    ]
    paths += ["empty", "store/a.txt", "data", "new/step-1/weights.bin"]
    calls = ["os.rename(A, B)", "os.mkdir(A)", "os.rmdir(A)", "os.unlink(A)", "shutil.rmtree(A)"]
    calls += [
        "Path(A).write_text(B)",
        "with open(A, 'a') as f: f.write(B)",
        "os.symlink(os.path.abspath(A), B)",
    ]
    calls += ["shutil.copyfile(A, B)", "seen = sorted(os.listdir(A))"]
    steps = [f"A, B = {choose(paths)!r}, {choose(paths)!r}\n{choose(calls)}" for _ in range(40)]
    expected = outcome(steps, twin)
    with overlay.redirecting():
        assert outcome(steps, project) == expected
