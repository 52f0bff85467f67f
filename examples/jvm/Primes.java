import java.io.IOException;
import java.io.PrintStream;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.Scanner;
import java.util.stream.IntStream;

/** Answers each number with the count of the primes below it, and of the questions so far. */
public class Primes {
    static long below(int limit) {
        return IntStream.range(2, limit)
                .filter(n -> IntStream.rangeClosed(2, (int) Math.sqrt(n)).noneMatch(d -> n % d == 0))
                .count();
    }

    public static void main(String[] arguments) throws IOException {
        try (ServerSocket server = new ServerSocket(7000, 50, InetAddress.getLoopbackAddress())) {
            for (int asked = 1; ; asked++) {
                try (Socket client = server.accept()) {
                    long primes = below(new Scanner(client.getInputStream()).nextInt());
                    new PrintStream(client.getOutputStream(), true).println(primes + " (question " + asked + ")");
                }
            }
        }
    }
}
