/** Makes a system call that nothing else makes, often enough to be compiled. */
public class Stacks {
    static long inner() { return new java.io.File("/").getFreeSpace(); }

    static long outer() { return inner() + 1; }

    public static void main(String[] arguments) {
        for (int i = 0; i < 30000; i++) outer();
    }
}
