package edu.anu.spice;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;

/** SPICE's own scorer. The first argument names the output, which SPICE cannot write on Java 15 or newer. */
public final class StockSpice {
    public static void main(String[] arguments) throws Exception {
        SpiceScorer scorer = new SpiceScorer();
        scorer.scoreBatch(new SpiceArguments(Arrays.copyOfRange(arguments, 1, arguments.length)));
        Files.writeString(Path.of(arguments[0]), scorer.stats.toJSONString());
    }
}
