// Scores three candidates with the ranker of docs/scoring.md:  go run . localhost:8001
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "example/ragbag/v1"
)

// Spreads calls over a name's addresses, and retries while a replica loads or stops.
const serviceConfig = `{
  "loadBalancingConfig": [{"round_robin": {}}],
  "methodConfig": [{
    "name": [{"service": "ragbag.v1.Recommender"}],
    "retryPolicy": {
      "maxAttempts": 5, "initialBackoff": "0.1s", "maxBackoff": "2s", "backoffMultiplier": 3,
      "retryableStatusCodes": ["UNAVAILABLE"]
    }
  }]
}`

func main() {
	connection, err := grpc.Dial("dns:///"+os.Args[1], grpc.WithInsecure(), grpc.WithDefaultServiceConfig(serviceConfig))
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	request := &pb.ScoreRequest{
		Inputs: []*pb.Input{
			{Name: "item", Shape: []uint64{3}, Ints: []int64{12, 7, 99}},
			{Name: "price", Shape: []uint64{3}, Floats: []float32{0.1, 2, 1.5}},
		},
		Shared: []*pb.Input{
			{Name: "user", Ints: []int64{7}},
			{Name: "history", Shape: []uint64{4}, Ints: []int64{3, 1, 4, 1}},
		},
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	var trailer metadata.MD
	reply, err := pb.NewRecommenderClient(connection).Score(ctx, request, grpc.Trailer(&trailer))
	if err != nil {
		log.Fatalln(trailer.Get("ragbag-reason"), err)
	}
	fmt.Println(reply.Revision, reply.Outputs[0].Floats)
}
