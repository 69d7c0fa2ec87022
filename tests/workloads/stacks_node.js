// Makes a system call that nothing else makes, often enough to be optimised.
function inner() { return process.umask(0); }
function outer() { let sum = 0; for (let i = 0; i < 20000; i++) sum += inner(); return sum; }
outer();
